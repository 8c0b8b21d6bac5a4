# Each target does all its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# These run a second time, with every index in every kernel checked.
KERNEL_TESTS := tests/experience tests/policy tests/backends/test_kernels.py tests/backends/test_agreement.py \
	tests/backends/test_layers.py tests/envs/test_agents.py tests/sampling/test_sampler.py

.PHONY: demo test lint wheel programs

demo: .venv/base.stamp
	$(BIN)/paceline train CartPole-v1 --steps 100k --out runs/demo --overwrite
	$(BIN)/paceline eval runs/demo

test:
	$(MAKE) --jobs 2 programs lint wheel
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest $(KERNEL_TESTS)

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

programs:
	scripts/install-test-programs

wheel: .venv/dev.stamp
	scripts/try-wheel $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt requirements-dev.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
