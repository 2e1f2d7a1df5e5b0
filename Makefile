PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TOOLS = $(abspath $(VENV))/tools
# What these test is the same however the steps of a run are compiled.
FOR_ANY_STRATEGY = changes forked_optimizers idle_forks keeping member_settings planner \
  released_jobs restart slurm_workers storage
ENGINE_TESTS = $(filter-out $(foreach name,$(FOR_ANY_STRATEGY),%/test_$(name).py), \
  $(wildcard $(addprefix tests/,engine/test_*.py protocol/test_*.py))) \
  $(addprefix tests/data/,test_batches.py test_blocks.py test_processes.py test_wide_values.py) \
  $(addprefix tests/,cluster/test_several_hosts.py evaluation/test_evaluate.py \
  checkpointing/test_training.py debug/nan/test_guard.py debug/nan/test_recovery.py)
STRATEGY_MARKS = not heavy
# Only these files are collected, since others import extras.
GPU_TESTS = -m gpu $(shell grep -rl --include='test_*.py' 'pytest\.mark\.gpu' tests | sort)

# Tests start hundreds of Pythons, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu rehearse-gpu test-strategies test-slow test-heavy test-all lint docs bench

demo: $(VENV)/.has-tensorboard
	$(BIN)/jaxhooks demo

test: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist loadfile

# It installs nothing, not even jaxhooks: PYTHON must have JAX for the accelerator already.
test-gpu:
	JAXHOOKS_TEST_DEVICES=accelerator PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" \
	  $(PYTHON) -m pytest -n auto --maxprocesses 8 --durations 10 $(GPU_TESTS)

# The same tests on one CPU device, where jobs choose their strategies as on a GPU.
rehearse-gpu: $(VENV)/.has-test
	JAXHOOKS_TEST_DEVICES=1 JAXHOOKS_TEST_STRATEGY=gpu $(BIN)/pytest -n 2 --dist loadfile $(GPU_TESTS)

# The engine's tests again, with the strategies that accelerators get in the place of the CPU's.
test-strategies: $(VENV)/.has-dev
	for strategy in single masked; do \
	  JAXHOOKS_TEST_STRATEGY=$$strategy $(BIN)/pytest -m '$(STRATEGY_MARKS)' -n 2 --dist loadfile $(ENGINE_TESTS) || exit 1; \
	done

test-slow: $(addprefix $(VENV)/.has-,dev neighbours tensorflow-cpu)
	$(BIN)/pytest -m slow -rs -n 2 --dist loadfile

# libtpu allows one process at a time, so its tests are not spread over cores.
test-heavy: $(addprefix $(VENV)/.has-,dev tools neighbours tensorflow-cpu libtpu cuda)
	PATH="$$PATH:$(TOOLS)/bin" $(BIN)/pytest -m heavy -rs -n 2 --dist loadgroup
	$(BIN)/pytest -m alone -rs

test-all: test test-strategies test-slow test-heavy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.peers

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Whichever of gcloud, shellcheck and SeaweedFS is not on the PATH comes from conda-forge.
$(VENV)/.has-tools: | $(BIN)/pip
	missing="$$(command -v gcloud >/dev/null || echo google-cloud-sdk) $$(command -v shellcheck >/dev/null || echo shellcheck) $$(command -v weed >/dev/null || echo seaweedfs)"; \
	[ "$$missing" = "  " ] || micromamba create --yes --quiet --prefix $(TOOLS) --channel conda-forge $$missing
	@touch $@

# The version that JAX pins, in a folder of its own so that no other test loads it. Not every
# machine can get it, and there its tests are skipped, unless REQUIRE_ALL_TESTS is set.
$(VENV)/.has-libtpu: $(VENV)/.has-dev
	pin="$$($(BIN)/python -c 'import importlib.metadata as m; print(next(r.split(";")[0] for r in m.requires("jax") if r.startswith("libtpu")))')"; \
	if $(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/libtpu "$$pin"; then touch $@; \
	else echo "WARNING: without libtpu, nothing is compiled for a TPU." >&2; [ -z "$(REQUIRE_ALL_TESTS)" ]; fi

# The GPU compiler, likewise. It needs no driver, and none of CUDA's libraries.
$(VENV)/.has-cuda: $(VENV)/.has-dev
	version="$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')"; \
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/cuda \
	  "jax-cuda12-plugin==$$version" "jax-cuda12-pjrt==$$version" nvidia-cuda-nvcc-cu12
	@touch $@

# In a folder of its own, since other libraries behave differently where they find TensorFlow.
$(VENV)/.has-tensorflow-cpu: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --no-compile --target $(VENV)/tensorflow \
	  "tensorflow-cpu>=2.22" "numpy<2.6"
	@touch $@

# Pinned, so that pip takes a CPU build of that version where the machine offers one.
$(VENV)/.has-neighbours: override PINS += torch==2.13.0

# With OLDEST set, each dependency is installed at its lower bound.
ifdef OLDEST
override PINS += $(shell sed -n '/^dependencies/,/^]/s/ *"\([^"]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
endif

# Installs the project with the extra that the file is named after, and any PINS.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]' $(PINS)
	@touch $@
