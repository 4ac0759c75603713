PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLOORS ?= .venv-floors
PACKAGES := conditioning lssvm pipeline terrafit terrafit_support

# Tests start hundreds of processes, which would each compile every module that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-cluster test-floors lint bench

demo: $(VENV)/with-base
	$(MAKE) --no-print-directory $(VENV)/kernels
	$(BIN)/terrafit demo demo --overwrite

test: $(VENV)/with-dev
	$(MAKE) --no-print-directory $(VENV)/kernels
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --ignore tests/cluster

# Several hosts in network namespaces, which needs root, and the dashboard in a browser.
test-cluster: $(VENV)/with-dev
	sh tests/cluster/install.sh "$(abspath $(VENV))/minio"
	PATH="$$PATH:$(abspath $(VENV))/minio/bin:/usr/sbin" $(BIN)/pytest tests/cluster

# Runs the demo on the lowest version of each dependency that pyproject.toml allows.
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	echo "*" > $(FLOORS)/.gitignore
	$(FLOORS)/bin/pip install --quiet uv
	$(FLOORS)/bin/uv pip install --python $(FLOORS)/bin/python --resolution lowest-direct --editable .
	NUMBA_CACHE_DIR=$(FLOORS)/kernels $(FLOORS)/bin/terrafit demo $(FLOORS)/demo

# Any warning fails the build. Open docs/_build/html/index.html.
docs: $(VENV)/with-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --doctree-dir docs/_build/doctrees docs docs/_build/html

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Needs the peers and the public data: see docs/performance.md.
bench: $(VENV)/with-bench
	PATH="$(abspath $(BIN)):$$PATH" benchmarks/all.sh

# Compiles on all cores. The environment must exist, so other targets make this in their recipes.
$(VENV)/kernels: build_kernels.py pyproject.toml $(shell find $(PACKAGES) -name '*.py')
	$(BIN)/python build_kernels.py
	touch $@

# Later commands need byte code if Python may not write it. pip would compile on one core, with the libraries'
# own tests and without this checkout. Some libraries ship files that do not compile. The tests and the manual
# write only what they import, which is a minute faster.
$(VENV)/with-%: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".$(if $(filter base,$*),,[$*])"
	$(if $(filter dev docs,$*),,$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ $(VENV)/lib $(PACKAGES) || true)
	touch $@
