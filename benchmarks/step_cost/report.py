"""The tables, from saved results."""

from collections.abc import Mapping

from benchmarks import reporting
from benchmarks.step_cost import cases
from benchmarks.step_cost.cases import Results
from benchmarks.step_cost.methods import ADAM


def _beside_adam(results: Results, name: str, key: str) -> str:
    value, unit = results[name][key], results[ADAM][key]
    if name != ADAM:
        return f"{value / unit:.1f}×"
    return f"{value:.2g} s" if key == "compile" else f"{1e3 * value:.3g} ms"


def of_tree(title: str, results: Results) -> str:
    def cells(name: str) -> list[str]:
        row = results[name]
        times = (_beside_adam(results, name, key) for key in ("mean", "compile"))
        return [
            name,
            *times,
            f"{row['state']:.1f}",
            f"{row['temporary']:.1f}",
            f"{row['branches']}",
        ]

    columns = ["Update", "Compiling", "State copies", "Temporary copies", "Loops and branches"]
    return reporting.table([title, *columns], map(cells, results))


def tables(rows: Mapping[str, Results]) -> str:
    names = list(rows[next(iter(cases.CALLS))])
    calls = ([call, *(_beside_adam(rows[call], x, "mean") for x in names)] for call in cases.CALLS)
    trees = [of_tree(title, rows[title]) for title in cases.TREES]
    return "\n\n".join(
        [*trees, reporting.table(["An update, by interface and size", *names], calls)]
    )
