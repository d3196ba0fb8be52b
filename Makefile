PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint benchmarks

demo: $(VENV)/.benchmarks
	$(VENV)/bin/python -m benchmarks.demo

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -n auto $(TESTS)

lint: $(VENV)/.test $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

benchmarks: $(VENV)/.benchmarks
	set -e; for name in step_cost curvature rates variants reliability peers; do \
		$(VENV)/bin/python -m benchmarks.$$name; \
	done

# Each stamp stands for one installed extra.
$(VENV)/.benchmarks $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

$(VENV):
	$(PYTHON) -m venv $@
