"""The table, from saved results: per problem, the loss of each method."""

from collections.abc import Mapping

import numpy as np

from benchmarks import reporting
from benchmarks.tuning_free.contest import OURS
from benchmarks.tuning_free.problems import HELD_OUT

Row = Mapping[str, float]
PRODIGY, ADAM = "prodigy, averaged", "tuned Adam"
COLUMNS = ("start", *OURS, PRODIGY, "prodigy, cosine", ADAM)


def excess_ratio(row: Row, method: str) -> float:
    """Its loss above the lowest seen, over tuned Adam's. A millionth of the descent is a tie."""
    floor = min(row.values())
    tie = 1e-6 * (row["start"] - floor)
    return (row[method] - floor + tie) / (row[ADAM] - floor + tie)


def tables(rows: Mapping[str, Row]) -> str:
    body = [
        [name + " (held out)" * (name in HELD_OUT), *(f"{row[x]:.4g}" for x in COLUMNS)]
        for name, row in rows.items()
    ]
    wins = [f"{sum(r[m] <= r[PRODIGY] for r in rows.values())} of {len(rows)}" for m in OURS]
    ratios = [np.median([excess_ratio(row, m) for row in rows.values()]) for m in COLUMNS[1:]]
    body.append(["**As low as averaged Prodigy on**", "", *wins, "", "", ""])
    body.append(["**Median excess loss, over Adam's**", "", *(f"{x:.2f}×" for x in ratios)])
    return reporting.table(["Loss", *COLUMNS], body)
