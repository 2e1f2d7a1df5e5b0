PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-all lint bench

demo: $(VENV)/.has-tensorboard
	$(BIN)/jaxhooks demo

test: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Installs the project with the extra that the file is named after.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
