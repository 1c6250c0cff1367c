PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With bytecode on disk, each process that a test starts need not compile the package again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2

# What runs a second time, on a GPU or on the stand-in for one.
DEVICE_TESTS := tests/device tests/gradients/test_models.py tests/gradients/test_half_precision.py \
	tests/gradients/test_replay.py tests/privacy/test_sensitivity.py tests/privacy/test_clipping.py \
	tests/privacy/test_noise.py tests/plugin/test_private.py tests/plugin/test_ragged.py \
	tests/plugin/test_compile.py tests/gradients/test_engine.py::test_on_cuda

.PHONY: demo lint check test test-quick test-device gpu-check check-package docs benchmark

demo: $(VENV)/.runtime
	$(BIN)/lightning-persample

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Side by side, as mypy uses one core, and so does the start of pytest.
check: $(VENV)/.dev
	$(MAKE) -j 2 lint test-quick

test: $(VENV)/.dev
	$(MAKE) -j 2 lint test-device
	$(PYTEST)

test-quick: $(VENV)/.dev
	$(PYTEST) -m "not slow and not hub" --two-cases

test-device: $(VENV)/.dev
	TEST_DEVICE=cuda $(PYTEST) -rs $(DEVICE_TESTS)

gpu-check: $(VENV)/.dev
	.ci/gpu-check $(BIN)/python $(DEVICE_TESTS)

check-package: $(VENV)/.dev
	.ci/check-package $(BIN)/python

docs: $(VENV)/.dev
	$(BIN)/python -m mkdocs build --strict

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/.runtime
