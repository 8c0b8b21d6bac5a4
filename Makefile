# Each target does all its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Packages are installed uncompiled, so the modules in use must keep their bytecode for the many subprocesses.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# `make test` builds the site with its own tools, so that two installs never run at once.
DOCS_TOOLS ?= docs
# These run a second time, with every index in every kernel checked.
KERNEL_TESTS := tests/experience tests/policy tests/backends/test_kernels.py tests/backends/test_agreement.py \
	tests/backends/test_layers.py tests/envs/test_agents.py tests/sampling/test_sampler.py \
	tests/off_policy/test_gradients.py tests/off_policy/test_replay.py
QUICK_TESTS := tests/config tests/spaces tests/experience tests/policy tests/learning tests/test_public_surface.py

.PHONY: demo docs test quick bounds lint wheel programs

demo: .venv/base.stamp
	$(BIN)/paceline train CartPole-v1 --steps 100k --out runs/demo --overwrite
	$(BIN)/paceline eval runs/demo

test:
	$(MAKE) --jobs 2 programs wheel bounds lint docs DOCS_TOOLS=dev
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

quick: lint
	$(BIN)/pytest --quiet --numprocesses logical --maxprocesses 4 --dist worksteal $(QUICK_TESTS)

bounds: .venv/dev.stamp
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --quiet $(KERNEL_TESTS)

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site goes to build/docs/index.html. A warning, such as a link to a missing page or heading, is an error.
docs: .venv/$(DOCS_TOOLS).stamp
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --doctree-dir build/doctrees docs build/docs

programs:
	scripts/install-test-programs

wheel: .venv/dev.stamp
	scripts/try-wheel $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/docs.stamp: pyproject.toml constraints.txt requirements-docs.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-docs.txt
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt requirements-dev.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
