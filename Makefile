# Each target makes its own virtual environment. Choose another Python with, for instance,
# make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= auto
BIN := $(VENV)/bin

# Keep bytecode, so that each module is compiled once, when it is first imported.
unexport PYTHONDONTWRITEBYTECODE
export UV := $(abspath $(BIN))/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python

.PHONY: demo test chromium lint pytest wheel oldest docs benchmarks

demo: $(VENV)/installed
	$(BIN)/jaxcl demo

# The two installers work side by side. The linters use one core, and wait only for their own.
test:
	$(MAKE) --jobs 2 --keep-going lint pytest BEFORE_TESTS=chromium

# Only root can install the browser, and only with apt. Elsewhere its test may be skipped.
chromium:
	@command -v chromium || { [ "$$(id -u)" = 0 ] && command -v apt-get && apt-get -qq update \
		&& DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends chromium; \
	} > /dev/null || echo "Chromium is missing. Install it to test the JavaScript page."

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiling frees and allocates many small blocks. So glibc is told to keep more of them at hand, and
# to give all threads one heap, which lies on huge pages and does not shrink.
MALLOC := tcache_count=4000 mxfast=0 arena_max=1 hugetlb=1 top_pad=16777216 \
	mmap_threshold=33554432 trim_threshold=1073741824

# TESTS holds more arguments for pytest. conftest.py groups the tests and orders the groups.
pytest: $(VENV)/installed-test $(BEFORE_TESTS)
	GLIBC_TUNABLES=$$(printf 'glibc.malloc.%s:' $(MALLOC)) $(BIN)/pytest -q \
		-n $(WORKERS) --maxprocesses 4 --dist loadgroup --no-loadscope-reorder $(TESTS)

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
