"""Eigentune, CT-AGD and adaptive variance reduction, as Optax gradient transformations."""

from ctagd_optax.averaging.averaged import averaged
from ctagd_optax.eigenbasis.axes import leaf_axes
from ctagd_optax.eigenbasis.eigentune import eigentune, scale_by_eigentune
from ctagd_optax.epoch_newton.centroid import centroid_newton
from ctagd_optax.epoch_newton.ctagd import ctagd, curvature_tuned
from ctagd_optax.inspection import curvature, diagnostics, eval_params, sample_index, sample_key
from ctagd_optax.loops.batch import batch_step
from ctagd_optax.loops.compiled import MinimizeResult, minimize
from ctagd_optax.loops.flax_steps import nnx_step, train_state_step
from ctagd_optax.loops.statistics import refit_statistics
from ctagd_optax.upgrade.restoring import upgrade_state
from ctagd_optax.variance_reduction.blocks import (
    adagrad_norm,
    normalized_momentum,
    normalized_storm,
)
from ctagd_optax.variance_reduction.methods import adaptive_vr, anytime_vr
from ctagd_optax.variance_reduction.reservoir import reservoir
from ctagd_optax.variance_reduction.stages import Stage

__all__ = [
    "MinimizeResult",
    "Stage",
    "adagrad_norm",
    "adaptive_vr",
    "anytime_vr",
    "averaged",
    "batch_step",
    "centroid_newton",
    "ctagd",
    "curvature",
    "curvature_tuned",
    "diagnostics",
    "eigentune",
    "eval_params",
    "leaf_axes",
    "minimize",
    "nnx_step",
    "normalized_momentum",
    "normalized_storm",
    "refit_statistics",
    "reservoir",
    "sample_index",
    "sample_key",
    "scale_by_eigentune",
    "train_state_step",
    "upgrade_state",
]
