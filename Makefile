PINNED := $(shell cat .python-version)
# The first of these that is Python 3.14 or later. It is asked from /, where pyenv does not read .python-version.
find_python = $(shell cd / && for name in $(1); do \
	$$name -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null && break; done)

PYTHON ?= $(call find_python,python$(PINNED) python3.15 python3)
VERSION := $(or $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null),$(PINNED))
venv_for = $(if $(filter $(PINNED),$(1)),.venv,.venv-$(1))
RUN := $(call venv_for,$(VERSION))
BIN := .venv/bin
DEV := .venv/dev-installed

.PHONY: run test lint kernels bench gpu-check gpu-rehearsal newest

run: $(RUN)/installed
	$(RUN)/bin/python -m engine.train

# Triton chooses between its compiler and its interpreter on import, so the kernel tests need a process of their own.
# xdist would take the files with few tests last, and those are the slow ones.
test: $(DEV)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 $(BIN)/pytest --numprocesses 2 -m kernels

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

kernels: $(DEV)
	$(BIN)/cmake -S . -B build -DPython3_EXECUTABLE=$(abspath $(BIN)/python)
	$(BIN)/cmake --build build --parallel 3
	$(BIN)/ctest --test-dir build --output-on-failure --parallel 2

bench: $(DEV)
	$(BIN)/pytest bench/ --benchmark-only

# With USE=python3, on that interpreter's own packages: nothing is installed.
gpu-check: $(if $(USE),,$(DEV))
	$(or $(USE),$(BIN)/python) -m bench.gpu_check

gpu-rehearsal: $(if $(USE),,$(DEV))
	$(or $(USE),$(BIN)/python) -m bench.gpu_check --rehearse

# The tests need onnxruntime, which has no build for Python 3.15. So there, this installs Nacre, trains and predicts.
newest: .venv-3.15/pyvenv.cfg
	.venv-3.15/bin/pip install --quiet .
	rm -f .venv-3.15/installed
	.venv-3.15/bin/python -P tests/installed.py

%/installed: pyproject.toml %/pyvenv.cfg
	$*/bin/pip install --quiet --editable .
	touch $@

$(DEV): pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed

# $(call create,VERSION) makes the target's environment with exactly that Python.
define create
	@python="$(if $(filter $(1),$(VERSION)),$(PYTHON))"; python="$${python:-$(call find_python,python$(1))}"; \
	if [ -z "$$python" ]; then \
		echo "error: this needs python$(1) on the PATH. Get it from python.org, your system's packages," \
			"'uv python install $(1)' or 'conda create -n nacre python=$(1)'." >&2; exit 1; \
	fi; \
	"$$python" -m venv --clear $(@D)
endef

.venv/pyvenv.cfg: .python-version
	$(call create,$(PINNED))

.PRECIOUS: .venv-%/pyvenv.cfg
.venv-%/pyvenv.cfg:
	$(call create,$*)
