# Each target makes its own virtual environment. Choose another Python with, for instance,
# make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint pytest wheel benchmarks

demo: $(VENV)/installed
	$(BIN)/jaxcl demo

test: lint pytest

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile $(TESTS)

# Installs the wheel where nothing else is, and runs the demo from outside the checkout.
wheel:
	PYTHON=$(PYTHON) bash .ci/wheel

# Installs the peers that the benchmarks compare with. docs/results.md has the commands.
benchmarks: $(VENV)/installed-benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
