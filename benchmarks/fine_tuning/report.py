"""The table, from saved results: `rows[mode][method]`."""

from typing import Any

from benchmarks import reporting


def tables(rows: dict[str, dict[str, Any]]) -> str:
    def cell(result: dict[str, Any] | None) -> str:
        if result is None:
            return ""
        rate = f" ({result['rate']:g})" if result["rate"] else ""
        return f"{result['loss']:.3f} / {result['accuracy']:.1%}{rate}"

    body = ([name, *(cell(row.get(name)) for row in rows.values())] for name in rows["full"])
    return reporting.table(["Test loss / accuracy (rate)", *rows], body)
