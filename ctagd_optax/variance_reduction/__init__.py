"""Tuning-free variance reduction, in which one update is one gradient evaluation."""
