"""One workload interface, one trainer, one tuner, one store of runs and one gain."""
