"""What is timed."""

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
MATRIX = {ADAM: DEFAULTS[ADAM], MUON: optax.contrib.muon(1e-3), "eigentune": co.eigentune(1e-3)}
