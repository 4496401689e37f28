PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
KERNEL_SOURCES := $(shell find sycl_src cmake -type f -not -name '*.pyc') CMakeLists.txt
CPP_SOURCES := $(shell find sycl_src tests -name '*.cpp' -o -name '*.hpp')
RIG_SOURCES := $(shell find tools/rig -name '*.cpp' -o -name '*.hpp')
# An editable install that keeps its build folder, so that only changed kernels are compiled.
INSTALL := $(PIP) --no-build-isolation --config-settings=build-dir=build/kernels --editable
# Most of a test's time is on one core, while the driver builds a module. So two processes share the
# tests, each taking runs of neighbours, which use the same modules.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: run test test-slow test-sweep test-driver test-emulator test-packages nvidia-pack lint tidy gpu-code \
  ggml-hashes bench clean

# With the gguf package, which holds the codebooks of iq1 to iq3.
run: $(VENV)/installed-models
	$(BIN)/lowp-sycl devices
	$(BIN)/lowp-sycl test --output ops

test: $(VENV)/installed-test
	$(PYTEST)

test-slow: $(VENV)/installed-test
	$(PYTEST) -m slow

# Every architecture of transformers that can be made small.
test-sweep: $(VENV)/installed-test
	$(PYTEST) -m sweep tests/nn

# Through Intel's GPU driver, with no GPU. It needs Debian's intel-opencl-icd.
test-driver: $(VENV)/installed-test
	$(BIN)/python tools/gpu_driver.py
	$(BIN)/python -m pytest -m driver tests/driver

# Every GPU module on a strict emulator. JOBS takes the tool's arguments, such as a pattern.
test-emulator: $(VENV)/installed-test
	$(BIN)/python tools/gpu_results.py $(JOBS)
	$(if $(JOBS),,$(BIN)/python -m pytest -m rig tests/rig)
	$(if $(JOBS),,for units in 8 '8 --truncating' 16 '16 --truncating'; do \
	  $(BIN)/python tools/emulate.py --matrix-units $$units -- $(PYTEST) -m xmx tests/xmx || exit; done)

# For a machine with an NVIDIA GPU. NVIDIA_PACK takes the tool's arguments, such as --wide.
nvidia-pack: $(VENV)/installed-models
	$(BIN)/python tools/nvidia_pack.py dist/lowp_sycl_nvidia.tar.xz $(NVIDIA_PACK)

# Installs the wheel, the sdist and the git repository into fresh environments. The wheel is also
# tried with the oldest releases of its dependencies, and beside a stand-in for an XPU build of torch.
test-packages: $(VENV)/installed
	tools/check_packages.sh $(BIN)/python $(PACKAGES)

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	"$$($(BIN)/python cmake/conda_env.py icpx)/bin/compiler/clang-format" --dry-run -Werror \
	  $(CPP_SOURCES) $(RIG_SOURCES)

tidy: $(VENV)/tools
	tools/tidy.sh "$$($(BIN)/python cmake/conda_env.py icpx)" $(filter %.cpp,$(CPP_SOURCES))

# Each module for six GPUs. GPU_CODE takes the tool's arguments, such as --in-turn or a pattern.
gpu-code: $(VENV)/installed
	$(BIN)/python tools/gpu_code.py $(GPU_CODE)

# After a change to the runner's cases for ggml's formats.
ggml-hashes: $(VENV)/installed
	$(BIN)/python tools/record_ggml_hashes.py "$$($(BIN)/python cmake/conda_env.py llama)"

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
