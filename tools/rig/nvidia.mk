# The Makefile of the folder that nvidia_pack.py packs, for the machine with the card. That needs
# the Python that was packed for, with NumPy, ml_dtypes, mpmath and PyYAML.
PYTHON ?= python3
RESULTS := $(PYTHON) tools/gpu_results.py --nvidia
SANITIZED := $(RESULTS) --every 10 --under

export OCL_ICD_FILENAMES := $(CURDIR)/lib/librig_cuda.so
export OCL_ICD_VENDORS := $(CURDIR)/lib
export LOWP_RIG_MODULES := $(CURDIR)/ptx
export LD_LIBRARY_PATH := $(CURDIR)/lib$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))
export PYTHONPATH := $(CURDIR):$(CURDIR)/site
export PATH := $(PATH):/usr/local/cuda/bin

.PHONY: self-check test test-no-fp16 sanitize bench run

self-check:
	$(PYTHON) -m lowp_sycl devices
	$(RESULTS) '^self_check'

# JOBS takes the arguments of gpu_results.py, such as a pattern.
test:
	$(RESULTS) --exhaustive $(JOBS)

test-no-fp16:
	$(RESULTS) --exhaustive --no-fp16 $(JOBS)

sanitize:
	$(SANITIZED) 'compute-sanitizer --error-exitcode 1 --tool memcheck' $(JOBS)
	$(SANITIZED) 'compute-sanitizer --error-exitcode 1 --tool racecheck' $(JOBS)

# It needs PyTorch for CUDA. ONLY is a pattern for the rows' names.
bench:
	$(PYTHON) benchmarks/nvidia.py --only '$(ONLY)'

run:
	$(COMMAND)
