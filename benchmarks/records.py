"""Finished runs, kept on disk so that an interrupted benchmark goes on from where it stopped."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Records:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs = json.loads(path.read_text()) if path.exists() else {}

    def get(self, description: Any, run: Callable[[], Any]) -> Any:
        """The result of the run with this description, which is made now if it is missing."""
        key = json.dumps(description, sort_keys=True)
        if key not in self.runs:
            self.runs[key] = run()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_suffix(".partial")  # An interrupted write loses nothing.
            partial.write_text(json.dumps(self.runs))
            partial.replace(self.path)
        return self.runs[key]
