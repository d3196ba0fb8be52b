"""Training steps and loops for any Optax optimizer."""
