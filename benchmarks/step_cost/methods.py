"""What is timed."""

import jax.numpy as jnp
import optax

import ctagd_optax as co

STEPS = 100  # A whole epoch or budget.
ADAM, MUON = "adam", "muon"

_sgd = optax.sgd(0.01, 0.9)
DEFAULTS = {
    ADAM: optax.adam(1e-3),
    "averaged": co.averaged(_sgd),
    "ctagd": co.ctagd(0.01, STEPS, momentum=0.9),
    "centroid_newton": co.centroid_newton(_sgd, STEPS),
    "anytime_vr": co.anytime_vr(0),
}
ALL = DEFAULTS | {
    "centroid_newton over adam": co.centroid_newton(DEFAULTS[ADAM], STEPS),
    "ctagd, paper": co.ctagd(0.01, STEPS, momentum=0.9, variant="paper"),
    "adaptive_vr, paper": co.adaptive_vr(STEPS * 5 // 4, 0, variant="paper"),
    "anytime_vr, paper": co.anytime_vr(0, variant="paper"),
}


def _in_a_long_run(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Eigentune turns its bases more often in its first 360 updates."""
    return optax.GradientTransformationExtraArgs(
        lambda params: optax.tree.set(tx.init(params), updates=jnp.int32(360)), tx.update
    )


MATRIX = {
    ADAM: DEFAULTS[ADAM],
    MUON: optax.contrib.muon(1e-3),
    "eigentune": _in_a_long_run(co.eigentune(1e-3)),
}
