import jax
import optax
import pytest

import ctagd_optax as co
from tests.driving import assert_close, run
from tests.everyday_uses import USES, fine_tuning, losses

WRAPPERS = [co.curvature_tuned, co.centroid_newton]


@pytest.mark.parametrize("name", USES)
def test_defaults_never_ruin_the_base(name):
    use = USES[name]()
    alone, _ = losses(use, use.base)
    epoch_ends = slice(use.steps_per_epoch - 1, None, use.steps_per_epoch)
    for wrap in WRAPPERS:
        wrapped, params = losses(use, wrap(use.base, use.steps_per_epoch))
        assert wrapped.mean() <= 1.25 * alone.mean(), wrap.__name__
        assert wrapped[epoch_ends].mean() <= 1.25 * alone[epoch_ends].mean(), wrap.__name__
        assert params[epoch_ends].mean() <= 1.25 * alone[epoch_ends].mean(), wrap.__name__


def test_those_uses_do_ruin_the_published_formula():
    use = USES["unscaled features"]()
    published = co.curvature_tuned(use.base, use.steps_per_epoch, variant="paper")
    assert losses(use, published).mean() > 10 * losses(use, use.base).mean()


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_frozen_weights_do_not_move(wrap):
    use = fine_tuning(backbone=optax.set_to_zero())

    def gradient(params, t, _):
        return jax.grad(use.loss)(params, jax.random.key(t))

    params, state, _ = run(wrap(use.base, 20), gradient, use.params, 105)
    assert optax.tree.norm(optax.tree.sub(params, use.params)) > 1
    for weights in (params, co.eval_params(state, params)):
        assert_close(weights["layer0"], use.params["layer0"], 0)
