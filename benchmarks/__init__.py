"""The demo and the benchmarks. Run each from the repository's root with `python -m`."""
