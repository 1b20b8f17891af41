PYTHON ?= python3
BIN := .venv/bin
SEED ?= 1
TREES ?= 500

# Tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow test-browser test-postgres test-providers chaos test-chaos bench lint format check-wheel constraints

setup: .venv/installed

# An environment is made only once, because another Python's `venv` would break it.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Retinue needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: setup
	$(BIN)/retinue demo

test: setup
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m 'not slow'

test-slow: setup
	$(BIN)/pytest --numprocesses 3 --maxschedchunk 1 -m slow

test-browser: setup
	$(BIN)/pytest --numprocesses 3 tests/browser

# Given both folders at once, pytest would fold tests/postgres into tests, where norecursedirs skips it.
test-postgres: setup
	$(BIN)/pytest --numprocesses 3 --maxschedchunk 1 --postgres tests/postgres
	$(BIN)/pytest --numprocesses 3 --maxschedchunk 1 --postgres -m database tests

# The providers' SDKs need other versions of some libraries than constraints.txt pins.
test-providers: setup
	$(BIN)/python -m venv .venv/providers
	.venv/providers/bin/pip install --quiet --no-compile --constraint tests/providers/constraints.txt \
		--editable '.[bedrock,cohere,google,groq,huggingface,mistral,xai]' pytest pytest-asyncio pytest-timeout
	.venv/providers/bin/pytest --noconftest tests/providers

chaos: setup
	$(BIN)/python -m tests.chaos --seed $(SEED) --trees $(TREES)

test-chaos: setup
	$(BIN)/pytest tests/chaos

bench: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[peers]'
	$(BIN)/python -m benchmarks $(SUITES)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: setup
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/python docs/generate_api.py

check-wheel: setup
	.ci/check-wheel

# Pins what is installed in .venv. Upgrade there first.
constraints:
	$(BIN)/pip freeze --exclude-editable > constraints.txt
