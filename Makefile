PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin

.PHONY: install demo test test-onnx lint format

install: $(VENV)/.installed

# Python 3.11's own pip takes far longer than a new one, and any pip would compile the packages on one core, tests and all.
$(VENV)/.installed: setup.py
	$(PYTHON) -m venv --upgrade-deps $(VENV)
	PYTHONWARNINGS="ignore:Editable installation" $(BIN)/pip install --quiet --no-compile --editable ".[$(EXTRAS)]"
	$(BIN)/python -m compileall -qq -j0 -x /tests/ $(VENV)/lib depthjax || true  # It is only a cache.
	touch $@

demo: install
	$(BIN)/depthjax demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# ONNX export holds back JAX and Orbax, so it has an environment of its own.
test-onnx:
	$(MAKE) install VENV=$(VENV)-onnx EXTRAS=onnx,dev
	$(VENV)-onnx/bin/pytest tests/test_onnx.py tests/test_stored_formats.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
