"""The constants of the practical variants. Each changes only the constants of the bounds."""

# Stands in for the paper's unit of gradient size, so that a loss of small scale is treated like
# any other.
SMALL_GRADIENT = 1e-3

# Averages and reservoirs weight iterate t by t**RECENCY, which puts 94% on the later half.
RECENCY = 3

# A random iterate must have this many times less gradient than the leader to displace it.
RESERVOIR_HANDICAP = 2.0

# An average removes the jitter of long steps, so it pays to take longer ones than the paper does.
MOMENTUM_STEP_FACTOR = 8
STORM_STEP_FACTOR = 4
BETA_FACTOR = 4
ADAGRAD_STEP_FACTOR = 2

# In `anytime_vr`. STORM carries the T^(−1/3) rate, but AdaGrad's average usually wins.
ADAGRAD_STEPS_PER_PAIR = 4
