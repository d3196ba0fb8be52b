import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctagd_optax as co
from tests.driving import assert_close, run
from tests.reference import ctagd as reference

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(0)
HESSIAN, START, NOISE = RNG.uniform(0.2, 4, 11), RNG.normal(size=11), RNG.normal(size=(60, 11))
# The last coordinate never has a gradient, and the one before it only now and then.
ACTIVE = np.ones((60, 11))
ACTIVE[:, -1], ACTIVE[::3, -2] = 0, 0


def as_tree(x):
    return {"a": x[:6].reshape(2, 3), "b": x[6], "c": x[7:], "empty": x[:0]}


def as_vector(tree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def gradient_at(x, t):
    return jnp.asarray(ACTIVE)[t] * (HESSIAN * x + 0.3 * jnp.sin(x) + 0.01 * jnp.asarray(NOISE)[t])


@pytest.mark.parametrize("gradient", ["average", "last"])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([7] * 4, {}),
        ([7] * 4, {"momentum": 0.8}),
        ([2] * 8, {"momentum": 0.5}),
        ([6] * 4, {"weight_decay": 0.1}),
        ([6] * 4, {"eps": 0.01}),
        ([6] * 4, {"project": lambda x: x.clip(-0.5, 0.5)}),
        ([5, 8, 2, 8, 3], {"momentum": 0.5}),
    ],
    ids=["plain", "momentum", "T=2", "decay", "masked", "projected", "uneven"],
)
def test_follows_the_transcription(lengths, options, gradient):
    options = {"eps": 1e-8, "quantile": 0.3, "gradient": gradient, **options}
    options["newton_rate"] = lambda t: 0.3 / (1 + t / 16.0)
    rate = lambda t: 0.05 / (1 + t / 32.0)  # noqa: E731
    iterates, curvatures, gammas = reference.ctagd(
        lambda x, t: np.asarray(gradient_at(x, t)),
        START,
        lengths,
        steps_per_epoch=max(lengths),
        rate=rate,
        bounds=(0.4, 3.0),
        **options,
    )

    project = options.pop("project", lambda x: x)
    newton_rate = options.pop("newton_rate")
    tx = optax.chain(
        co.ctagd(
            lambda t: rate(t.astype(float)),
            max(lengths),
            newton_rate=lambda t: newton_rate(t.astype(float)),
            min_curvature=0.4,
            max_curvature=3.0,
            variant="paper",
            **options,
        ),
        optax.stateless(lambda us, ps: jax.tree.map(lambda u, p: project(p + u) - p, us, ps)),
    )
    ends = np.cumsum(lengths) - 1
    seen = run(
        tx,
        lambda p, t, _: as_tree(gradient_at(as_vector(p), t)),
        as_tree(jnp.asarray(START)),
        sum(lengths),
        lambda s, p: (as_vector(p), as_vector(co.curvature(s, p)), co.diagnostics(s)["gamma"]),
        extra=(lambda t: {"end_of_epoch": jnp.isin(t, ends)}) if len(set(lengths)) > 1 else None,
    ).seen
    assert_close((seen[0], seen[1][ends], seen[2][ends]), (iterates, curvatures, gammas), 1e-9)


def test_recovers_a_diagonal_hessian_and_lands_on_the_minimum():
    tx = co.ctagd(
        0.05, 6, newton_rate=1.0, min_curvature=0.01, eps=1e-13, gradient="last", variant="paper"
    )
    params, state, _ = run(tx, lambda x, *_: HESSIAN * (x - 2), jnp.asarray(START), 6)
    assert_close(co.curvature(state, params), HESSIAN, 1e-9)
    assert_close(params, np.full(11, 2.0), 1e-9)


def test_gamma_divides_any_base_and_the_base_sees_every_gradient():
    base = optax.adam(lambda t: 0.1 - 0.009 * jnp.float64(t))  # Optax's schedules are float32.
    tx = co.curvature_tuned(base, 4, min_curvature=0.25, max_curvature=0.25, variant="paper")
    steps = [
        np.diff(run(each, lambda x, t, _: jnp.asarray(NOISE)[t], START, 7).seen, axis=0)
        for each in (tx, base)
    ]
    assert_close(steps[0][:2], steps[1][:2], 1e-9)
    assert_close(steps[0][3:], steps[1][3:] / np.array([[0.25], [0.4375], [0.625]]), 1e-9)


def test_diagnostics_describe_the_last_epoch():
    hessian = np.array([0.1, 0.2, 1.0, 2.0, 50.0])
    tx = co.ctagd(0.01, 4, max_curvature=10, quantile=0.375, gradient="last", variant="paper")
    _, state, path = run(tx, lambda x, *_: hessian * x, jnp.ones(5), 5)
    expected = {
        "gamma": 0.65,
        "rate_multiplier": 1 / (0.65 + 0.35 / 4),
        "newton_norm": np.linalg.norm(path[3] - path[2]),
        "share_at_min_curvature": 0.4,
        "share_at_max_curvature": 0.2,
        "epoch": 1,
        "step_in_epoch": 1,
        "dropped": 0,
        "dropped_in_a_row": 0,
    }
    assert_close(co.diagnostics(state), expected, 1e-7)
