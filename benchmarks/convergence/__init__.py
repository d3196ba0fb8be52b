"""Epochs to a target, for the epoch methods and for tuned Optax baselines."""
