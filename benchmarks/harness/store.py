"""Finished runs, kept on disk so that an interrupted benchmark goes on from where it stopped."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def stored(path: Path, wanted: Sequence[Any], make: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """The result of each wanted run. Those that `path` lacks are made together, and added to it."""
    runs = json.loads(path.read_text()) if path.exists() else {}
    keys = [json.dumps(run, sort_keys=True) for run in wanted]
    missing = {key: run for key, run in zip(keys, wanted, strict=True) if key not in runs}
    if missing:
        runs.update(zip(missing, make(list(missing.values())), strict=True))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")  # An interrupted write loses nothing.
        partial.write_text(json.dumps(runs))
        partial.replace(path)
    return [runs[key] for key in keys]
