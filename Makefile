PYTHON ?= python3
VENV ?= .venv
SAVE_PLOTS ?= --inplace

.PHONY: demo test lint docs notebooks benchmarks device install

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

device: $(VENV)/.test
	$(VENV)/bin/python -m benchmarks.device

benchmarks: $(VENV)/.fine-tuning
	set -e; for name in steps_to_loss pretraining fine_tuning step_cost convergence accuracy \
		curvature tuning_free rates; do \
		$(VENV)/bin/python -m benchmarks.$$name; \
	done

install: $(VENV)/.test $(VENV)/.lint $(VENV)/.docs

# Each stamp stands for one installed extra.
$(addprefix $(VENV)/.,benchmarks fine-tuning test lint docs): $(VENV)/.%: pyproject.toml | $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -e ".[$*]"
	touch $@

$(VENV):
	$(PYTHON) -m venv $@
