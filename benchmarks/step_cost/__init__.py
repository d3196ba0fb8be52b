"""The cost of an update beside `optax.adam`, by size and by interface."""
