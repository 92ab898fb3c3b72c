PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-quick lint bench node-clients console-libraries

demo: $(VENV)/.has-weproxy
	@exec $(BIN)/weproxy demo $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/pytest --numprocesses 2 $(ARGS)

test-quick: $(VENV)/.has-dev
	$(BIN)/pytest --numprocesses 2 tests/integration tests/unit -m 'not slow' $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# A pinned OpenBLAS kernel would slow the peers.
bench: $(VENV)/.has-bench node-clients
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m bench $(ARGS)

# Without this, the tests of node-postgres are skipped.
node-clients: tests/clients/node_modules/.installed

tests/clients/node_modules/.installed: tests/clients/package.json
	cd tests/clients && npm install --no-package-lock --ignore-scripts --no-audit --no-fund
	@touch $@

# The result is committed, so that only this needs Node.
console-libraries:
	cd web && npm install --no-package-lock --ignore-scripts --no-audit --no-fund && node bundle.js

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-weproxy: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	@touch $@
