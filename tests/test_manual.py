import re

import pytest

import ctagd_optax as co
from benchmarks import demo, reporting
from benchmarks.__main__ import table_named


def examples(page):
    text = (reporting.ROOT / page).read_text("utf-8")
    return "".join(re.findall(r"```python\n(.*?)```", text, flags=re.S))


PAGES_WITH_CODE = [
    f"docs/{page.name}" for page in sorted(reporting.ROOT.glob("docs/*.md")) if examples(page)
]


def test_the_readme_example_prints_what_it_says(capsys):
    code = examples("README.md")
    exec(code, {})
    assert code.endswith(f"# {capsys.readouterr().out}")


@pytest.mark.parametrize("page", PAGES_WITH_CODE)
def test_the_manuals_examples_pass_their_own_assertions(page):
    code = examples(page)
    assert "assert" in code
    exec(code, {"__name__": __name__})


def test_the_api_page_lists_every_public_name():
    text = (reporting.ROOT / "docs" / "api.md").read_text("utf-8")
    assert sorted(re.findall(r"^ +- (\w+)$", text, flags=re.M)) == sorted(co.__all__)


@pytest.mark.parametrize("name", sorted(path.stem for path in reporting.RESULTS.glob("*.json")))
def test_the_tables_come_from_the_committed_results(name):
    tables = table_named(name).tables(reporting.load(name)["rows"])
    assert reporting.with_section(name, tables) == reporting.page_of(name).read_text("utf-8")


def test_the_demo_trains_every_optimizer_and_plots(tmp_path, capsys):
    demo.main(["--epochs", "5", "--plot", str(tmp_path / "demo.png")])
    accuracies = re.findall(r"([\d.]+)%", capsys.readouterr().out)
    assert len(accuracies) == len(demo.optimizers(2, 3))
    assert min(map(float, accuracies)) > 80
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
