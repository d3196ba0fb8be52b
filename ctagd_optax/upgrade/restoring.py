"""Trying each release's layout on a checkpoint."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from ctagd_optax.common.trees import Tree
from ctagd_optax.upgrade import conversions, eigentune_format_3, records


def upgrade_state(restore: Callable[[Tree], Tree], target: Tree) -> Tree:
    """Restores a checkpoint of any release, in today's layout.

    Args:
        restore: From a template to the restored tree, as
            `lambda template: flax.serialization.from_bytes(template, data)`. It is called with one
            layout after another, and must raise for those that do not fit.
        target: What you would restore into: a fresh optimizer state, or any tree that holds one.

    Returns:
        The restored tree, which gives the same answer and trains on.
    """
    errors = []
    try:
        return restore(jax.tree.map(lambda leaf: leaf, target))
    except Exception as error:  # Each library has its own errors for a tree that does not fit.
        errors.append(error)
    newest, *older = records.templates(target)
    for template in (*eigentune_format_3.templates(newest), *older):
        try:
            with _stand_ins(records.PICKLED | eigentune_format_3.PICKLED):
                restored = restore(template)
            return conversions.upgraded(target, restored)
        except Exception as error:
            errors.append(error)
    raise ValueError(
        f"The checkpoint fits no release's layout of `target`. For today's: {errors[0]!r}"
    ) from ExceptionGroup("One error per layout, the newest first", errors)


@contextlib.contextmanager
def _stand_ins(classes: Mapping[str, type]) -> Iterator[None]:
    """Lets `pickle` find the old records, by standing in for the modules that held them."""
    stand_ins: dict[str, Any] = {}
    for full_name, record in classes.items():
        path, name = f"ctagd_optax.{full_name}".rsplit(".", 1)
        if path not in stand_ins:
            stand_ins[path] = types.ModuleType(path)
            vars(stand_ins[path]).update(getattr(sys.modules.get(path), "__dict__", {}))
        setattr(stand_ins[path], name, record)
    present = {path: sys.modules[path] for path in stand_ins if path in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for path in stand_ins:
            del sys.modules[path]
        sys.modules.update(present)
