"""Passing an update's extra keywords on to an optimizer that takes them."""

import inspect
from typing import Any

import optax

from ctagd_optax.common.trees import Tree


def update(
    tx: optax.GradientTransformation, updates: Tree, state: Any, params: Tree, **extra: Any
) -> tuple[Tree, Any]:
    """`tx.update`, with the keywords that its signature accepts.

    `optax.with_extra_args_support` goes by the class instead, and so drops all for `MultiSteps`.
    """
    accepted = inspect.signature(tx.update).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        extra = {name: value for name, value in extra.items() if name in accepted}
    return tx.update(updates, state, params, **extra)


def flag(state: Any, name: str, extra: dict[str, Any], default: Any) -> Any:
    """The keyword `name`, or else the state's field of that name.

    Some wrappers drop keywords. So our loops also put them in that field, for one update.
    """
    delivered = getattr(state, name)
    return extra.get(name, default if delivered is None else delivered)
