PYTHON ?= python3
BIN := .venv/bin
# The checkers need the installed shape, kernelfarm/compiler and so on, so it is made here from links.
TREE := build/tree
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The tests start hundreds of processes, and without bytecode each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo torch test test-slow check-release lint format tree

demo: $(BIN)/kernelfarm
	$(BIN)/kernelfarm tune examples/network.py:classifier --time 30

# Without this, the tests that need PyTorch are skipped.
torch: $(BIN)/pytest
	$(INSTALL) --editable '.[torch-tests]'

test: $(BIN)/pytest
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow" $(PYTEST_ARGS)

test-slow: $(BIN)/pytest
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow $(PYTEST_ARGS)

check-release: $(BIN)/pytest
	$(BIN)/pytest tests/release $(PYTEST_ARGS)

lint: $(BIN)/pytest tree
	$(BIN)/ruff check --quiet .
	$(BIN)/ruff format --check --quiet .
	MYPYPATH=$(TREE) $(BIN)/mypy --package kernelfarm
	PYTHONPATH=$(TREE) $(BIN)/lint-imports --no-cache > build/layers.txt || { cat build/layers.txt; false; }

format: $(BIN)/pytest
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

tree:
	@$(BIN)/python .ci/link_tree.py $(TREE)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/kernelfarm: | $(BIN)/python
	$(INSTALL) --editable .

$(BIN)/pytest: | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
