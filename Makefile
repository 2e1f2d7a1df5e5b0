PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TOOLS = $(abspath $(VENV))/tools

.PHONY: demo test test-all lint bench

demo: $(VENV)/.has-tensorboard
	$(BIN)/jaxhooks demo

test: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist loadfile

# libtpu allows one process at a time, so these tests are not spread over cores.
test-all: test $(VENV)/.has-tools $(VENV)/.has-libtpu
	PATH="$$PATH:$(TOOLS)/bin" $(BIN)/pytest -m cloud -rs

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.peers

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Whichever of gcloud and shellcheck is not on the PATH comes from conda-forge.
$(VENV)/.has-tools: | $(BIN)/pip
	missing="$$(command -v gcloud >/dev/null || echo google-cloud-sdk) $$(command -v shellcheck >/dev/null || echo shellcheck)"; \
	[ "$$missing" = " " ] || micromamba create --yes --quiet --prefix $(TOOLS) --channel conda-forge $$missing
	@touch $@

# The version that JAX pins, in a folder of its own so that no other test loads it.
$(VENV)/.has-libtpu: $(VENV)/.has-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/libtpu \
	  "$$($(BIN)/python -c 'import importlib.metadata as m; print(next(r.split(";")[0] for r in m.requires("jax") if r.startswith("libtpu")))')"
	@touch $@

# Installs the project with the extra that the file is named after, and any PINS.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]' $(PINS)
	@touch $@
