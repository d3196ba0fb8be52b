PYTHON ?= python3
VENV ?= .venv
SAVE_PLOTS ?= --inplace

.PHONY: demo test lint docs notebooks benchmarks install

demo: $(VENV)/.benchmarks
	$(VENV)/bin/python -m benchmarks.demo

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -n auto $(TESTS)

lint: $(VENV)/.test $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.docs
	$(VENV)/bin/mkdocs build

notebooks: $(VENV)/.docs
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter execute $(SAVE_PLOTS) notebooks/*.ipynb

benchmarks: $(VENV)/.benchmarks
	set -e; for name in step_cost convergence curvature rates variants reliability peers; do \
		$(VENV)/bin/python -m benchmarks.$$name; \
	done

install: $(VENV)/.test $(VENV)/.lint $(VENV)/.docs

# Each stamp stands for one installed extra.
$(addprefix $(VENV)/.,benchmarks test lint docs): $(VENV)/.%: pyproject.toml | $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -e ".[$*]"
	touch $@

$(VENV):
	$(PYTHON) -m venv $@
