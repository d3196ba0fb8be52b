"""A baseline: CT-AGD with momentum written the obvious way, with `lax.cond` and `jnp.quantile`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ctagd_optax.epoch_newton.ctagd import EPS, MAX_CURVATURE, MIN_CURVATURE, NEWTON_RATE, QUANTILE


def direct_ctagd(rate: float, length: int, momentum: float) -> optax.GradientTransformation:
    sgd, each = optax.sgd(rate, momentum), jax.tree.map

    def init(params: Any) -> Any:
        buffers = tuple(optax.tree.zeros_like(params) for _ in range(5))
        return jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32), buffers, sgd.init(params)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        t, gamma, (num, den, total, last_params, last_grads), sgd_state = state
        steps, sgd_state = sgd.update(grads, sgd_state)
        moves, changes = optax.tree.sub(params, last_params), optax.tree.sub(grads, last_grads)
        num = each(lambda n, d, c: n + jnp.where(abs(d) > EPS, t * c / d, 0), num, moves, changes)
        den = each(lambda w, d: w + t * (abs(d) > EPS), den, moves)
        total = optax.tree.add_scale(total, t, grads)

        def within_epoch() -> tuple[Any, ...]:
            scaled = optax.tree.scale(1 / (gamma - (gamma - 1) * t / length), steps)
            return scaled, t + 1, gamma, (num, den, total)

        def end_of_epoch() -> tuple[Any, ...]:
            hessian = each(
                lambda n, w: jnp.clip(n / (w + EPS), MIN_CURVATURE, MAX_CURVATURE), num, den
            )
            newton = each(lambda g, h: -NEWTON_RATE * g / (t * length / 2) / h, total, hessian)
            next_gamma = jnp.quantile(ravel_pytree(hessian)[0], QUANTILE)
            return newton, 0 * t, next_gamma, optax.tree.zeros_like((num, den, total))

        updates, t, gamma, sums = jax.lax.cond(t == length - 1, end_of_epoch, within_epoch)
        return updates, (t, gamma, (*sums, params, grads), sgd_state)

    return optax.GradientTransformation(init, update)
