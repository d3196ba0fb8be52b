"""What is timed, and the memory traffic that each method cannot avoid."""

import optax

import ctagd_optax as co
from benchmarks.step_cost.direct_ctagd import direct_ctagd

EPOCH = 100
STEPS = EPOCH + 2  # Centroid Newton's leap, two updates after the epoch, is paid for too.

ADAM = "adam"


def with_budget(steps: int) -> dict[str, optax.GradientTransformation]:
    return {
        ADAM: optax.adam(1e-3),
        "ctagd": co.ctagd(0.01, EPOCH, momentum=0.9),
        "centroid_newton": co.centroid_newton(optax.sgd(0.01, 0.9), EPOCH),
        "adaptive_vr": co.adaptive_vr(steps, 0),
        "anytime_vr": co.anytime_vr(0),
    }


DEFAULTS = with_budget(STEPS)
ALL = DEFAULTS | {
    "ctagd, paper": co.ctagd(0.01, EPOCH, momentum=0.9, variant="paper"),
    "ctagd, direct transcription": direct_ctagd(0.01, EPOCH, momentum=0.9),
    "adaptive_vr, paper": co.adaptive_vr(STEPS * 5 // 4, 0, variant="paper"),
    "anytime_vr, paper": co.anytime_vr(0, variant="paper"),
}

# Reads and writes of a tree like the params, in the commonest update, were each buffer touched
# only once. All read the gradient (1) and change the params (2); a buffer that changes counts 2.
PASSES = {
    ADAM: 3 + 2 * 2,  # Two moments.
    "ctagd": 3 + 2 * 2 + 4 * 2 // 2,  # Momentum and g̃; four sums at every other step.
    "centroid_newton": 3 + 5 * 2,  # Momentum and four moments.
    "adaptive_vr": 3 + 3 * 2,  # v, the average and the point asked for.
    "anytime_vr": 3 + 2 * 2 + 1,  # The average and the point asked for; the path is only written.
    "ctagd, paper": 3 + 6 * 2,
    "ctagd, direct transcription": 3 + 6 * 2,
    "adaptive_vr, paper": 3 + 2 * 2,
    "anytime_vr, paper": 3 + 2 * 2 + 2,  # A mean and the point asked for; one candidate each way.
}
