PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
KERNEL_SOURCES := $(shell find sycl_src cmake -type f -not -name '*.pyc') CMakeLists.txt
CPP_SOURCES := $(shell find sycl_src tests -name '*.cpp' -o -name '*.hpp')
# An editable install that keeps its build folder, so that only changed kernels are compiled.
INSTALL := $(PIP) --no-build-isolation --config-settings=build-dir=build/kernels --editable

.PHONY: run test test-slow test-packages lint tidy gpu-code bench clean

run: $(VENV)/installed
	$(BIN)/lowp-sycl devices
	$(BIN)/lowp-sycl test

test: $(VENV)/installed-test
	$(BIN)/python -m pytest

test-slow: $(VENV)/installed-test
	$(BIN)/python -m pytest -m slow

# Installs the wheel, the sdist and the git repository into fresh environments.
test-packages: $(VENV)/installed
	tools/check_packages.sh $(BIN)/python $(PACKAGES)

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	"$$($(BIN)/python cmake/conda_env.py icpx)/bin/compiler/clang-format" --dry-run -Werror $(CPP_SOURCES)

tidy: $(VENV)/tools
	tools/tidy.sh "$$($(BIN)/python cmake/conda_env.py icpx)" $(filter %.cpp,$(CPP_SOURCES))

gpu-code: $(VENV)/installed
	$(BIN)/python tools/gpu_code.py

bench: $(VENV)/installed-test $(VENV)/installed-bench
	set -e; for script in $(filter-out %/harness.py,$(wildcard benchmarks/*.py)); do \
	  $(BIN)/python $$script; done

clean:
	rm -rf build dist $(VENV)/installed*

$(VENV)/tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip scikit-build-core py-rattler cmake ninja
	touch $@

$(VENV)/installed: $(VENV)/tools pyproject.toml $(KERNEL_SOURCES)
	@echo "Installing into $(VENV) and compiling the kernels; the first time takes a few minutes."
	$(INSTALL) .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(VENV)/installed
	$(INSTALL) '.[$*]'
	touch $@
