# Each target makes its own virtual environment. Choose another Python with, for instance,
# make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= auto
BIN := $(VENV)/bin

# Only what is imported gets compiled to bytecode, once.
unexport PYTHONDONTWRITEBYTECODE
export UV := $(abspath $(BIN))/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python

.PHONY: demo test lint pytest wheel oldest docs benchmarks

demo: $(VENV)/installed
	$(BIN)/jaxcl demo

test: lint pytest

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TESTS holds more arguments for pytest.
pytest: $(VENV)/installed-test
	$(BIN)/pytest -q -n $(WORKERS) --maxprocesses 4 --dist loadfile $(TESTS)

# Installs the wheel where nothing else is, and runs the demo from outside the checkout.
wheel: | $(BIN)/uv
	PYTHON=$(PYTHON) bash .ci/wheel

# Installs the least version allowed of each dependency, and runs the commands on them.
oldest: | $(BIN)/uv
	PYTHON=$(PYTHON) bash .ci/oldest

# Builds the manual and the reference, and fails on a broken link.
docs: $(VENV)/installed-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site
	@echo Open build/site/index.html

# Installs the peers that the benchmarks compare with. docs/results.md has the commands.
benchmarks: $(VENV)/installed-benchmarks

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	touch $@
