PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint docs notebooks benchmarks h100 device install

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
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter execute --inplace notebooks/*.ipynb

device: $(VENV)/.test
	$(VENV)/bin/python -m benchmarks.device

benchmarks: $(VENV)/.fine-tuning
	$(VENV)/bin/python -m benchmarks steps seconds scaling ablation drop_in cost epochs epochs_ablation
	$(VENV)/bin/python -m benchmarks tuning_free untuned tuning_free_ablation fine_tuning rates

h100: $(VENV)/.h100
	$(VENV)/bin/python -m benchmarks h100

install: $(VENV)/.test $(VENV)/.lint $(VENV)/.docs

# Each stamp stands for one installed extra.
$(addprefix $(VENV)/.,benchmarks fine-tuning h100 test lint docs): $(VENV)/.%: pyproject.toml | $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -e ".[$*]"
	touch $@

$(VENV):
	$(PYTHON) -m venv $@
