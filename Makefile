PYTHON ?= python
CPP = $(shell find csrc -name '*.cpp')
HEADERS = $(shell find csrc -name '*.h')
COMPILE = -std=c++17 -ffp-contract=off -fno-math-errno -pthread -Wall -Wextra -Werror -shared -fPIC -fvisibility=hidden
PYBIND = -isystem $(shell $(PYTHON) -c 'import pybind11; print(pybind11.get_include())')
NATIVE = $(PYBIND) -isystem $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
SCRIPTS = $(dir $(shell $(PYTHON) -c 'import sys; print(sys.executable)'))
OTHER_BUILD = $(PYTHON) -m pytest -p tests.kernels.other_build
ARM = build/arm-root
REPORT ?= build/gpu-check.md
EXTRA_SECONDS ?= 0

.PHONY: test lint gpu-check test-emulated-gpu test-reasoning test-avx-vnni test-neon test-asan

# The tests start hundreds of processes, and without cached bytecode each would compile its imports again.
test:
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(if $(SLOW),,-m "not slow and not reasoning")

lint:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(SCRIPTS)lint-imports --no-cache
	$(SCRIPTS)clang-format --dry-run --Werror $(CPP) $(HEADERS)

# A checkout that is not installed is installed first, from what the environment already has.
gpu-check:
	@$(PYTHON) -c 'import thermo_engine.models, thermo_engine.kernels._cpu' 2> /dev/null \
		|| $(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation -e .
	$(PYTHON) -m bench.gpu_check $(REPORT) $(EXTRA_SECONDS)

# Needs Linux, g++, and a PYTHON with `.[dev]`, torch for CUDA 13 (tried with 2.14.1) and `pip install ttsem==0.1.0`.
# ttsem asks for Python 3.12, and runs on 3.11 with --ignore-requires-python. No GPU is needed.
test-emulated-gpu:
	$(PYTHON) -m tests.emulation.stand_in h100 -c ''
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n 2 tests/emulation/test_*.py

test-reasoning:
	$(PYTHON) -m pytest -m reasoning -s tests/test_reasoning.py

# The AVX-VNNI path on a CPU with AVX-512 VNNI, which has the same instruction under another encoding.
test-avx-vnni: build/avx-vnni/_cpu.so
	KERNELS_BUILD=build/avx-vnni $(OTHER_BUILD) tests/kernels -k avx_vnni

# Needs Debian's qemu-user and g++-aarch64-linux-gnu.
test-neon: build/neon/_cpu.so
	KERNELS_BUILD=build/neon KERNELS_PYTHON='qemu-aarch64 -L $(ARM) $(ARM)/usr/bin/python3' \
		$(OTHER_BUILD) tests/kernels -m 'not in_process' -k 'not reference and not triton'

test-asan: build/asan/_cpu.so
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 KERNELS_BUILD=build/asan \
		$(OTHER_BUILD) --capture=sys tests/kernels tests/api/test_batching.py -k 'not reference and not triton'

build/avx-vnni/_cpu.so: $(CPP) $(HEADERS)
	mkdir -p $(@D)
	$(CXX) $(COMPILE) $(NATIVE) -O2 -DTHERMO_VNNI_AS_AVX512 $(CPP) -o $@

build/asan/_cpu.so: $(CPP) $(HEADERS)
	mkdir -p $(@D)
	$(CXX) $(COMPILE) $(NATIVE) -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all $(CPP) -o $@

build/neon/_cpu.so: $(CPP) $(HEADERS) | $(ARM)/usr/lib/python3/dist-packages/numpy
	mkdir -p $(@D)
	aarch64-linux-gnu-g++ $(COMPILE) $(PYBIND) -isystem $$(echo $(ARM)/usr/include/python3*) -idirafter $(ARM)/usr/include -O3 $(CPP) -o $@

$(ARM)/usr/lib/python3/dist-packages/numpy:
	bash tests/kernels/arm_root.sh $(ARM) $(PYTHON)
