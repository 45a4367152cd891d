PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test lint kernels bench

run: $(INSTALLED)
	$(BIN)/python -m engine.train

# Triton chooses between its compiler and its interpreter on import, so the kernel tests need a process of their own.
test: $(INSTALLED)
	$(BIN)/pytest
	TRITON_INTERPRET=1 $(BIN)/pytest -m kernels

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

kernels: $(INSTALLED)
	$(BIN)/cmake -S . -B build -DPython3_EXECUTABLE=$(abspath $(BIN)/python)
	$(BIN)/cmake --build build --parallel 3
	$(BIN)/ctest --test-dir build --output-on-failure

bench: $(INSTALLED)
	$(BIN)/pytest bench/ --benchmark-only

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
