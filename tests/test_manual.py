import importlib
import re

import pytest

from benchmarks import demo, reporting


def examples(page):
    text = (reporting.ROOT / page).read_text("utf-8")
    return "".join(re.findall(r"```python\n(.*?)```", text, flags=re.S))


def test_the_readme_example_prints_what_it_says(capsys):
    code = examples("README.md")
    exec(code, {})
    assert code.endswith(f"# {capsys.readouterr().out}")


def test_the_recipes_pass_their_own_assertions():
    code = examples("docs/recipes.md")
    assert "assert" in code
    exec(code, {"__name__": __name__})


@pytest.mark.parametrize(
    "name", ["step_cost", "curvature", "rates", "variants", "reliability", "peers"]
)
def test_the_tables_come_from_the_committed_results(name):
    manual = reporting.MANUAL.read_text("utf-8")
    tables = importlib.import_module(f"benchmarks.{name}").tables(reporting.load(name)["rows"])
    assert reporting.with_section(manual, name, tables) == manual


def test_the_demo_trains_every_optimizer_and_plots(tmp_path, capsys):
    demo.main(["--epochs", "5", "--plot", str(tmp_path / "demo.png")])
    accuracies = re.findall(r"([\d.]+)%", capsys.readouterr().out)
    assert len(accuracies) == len(demo.optimizers(2, 3))
    assert min(map(float, accuracies)) > 80
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
