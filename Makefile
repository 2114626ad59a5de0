PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# A checkout's extension keeps its symbols, so that `perf` can name the kernels.
EDITABLE := --no-build-isolation --config-settings cmake.define.STOKER_KEEP_SYMBOLS=ON \
  --config-settings install.strip=false --editable
NATIVE := $(wildcard csrc/*.cpp csrc/*.h csrc/simd/* benchmarks/*.cpp)
# The environment's own cmake and ninja serve where the machine has none.
export PATH := $(abspath $(BIN)):$(PATH)

# Compiling ahead spares hundreds of processes doing so where Python may not write bytecode.
# Files run in their own order: sorted by their count of tests, the few slow ones would come last.
PYTEST := $(BIN)/python -m compileall -q src && \
  $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
SLOW_LINT := $(BIN)/mypy && $(BIN)/lint-imports --no-logo
CROSS_CXX := aarch64-linux-gnu-g++
# What needs one of these is skipped without it, unless REQUIRE_SYSTEM_PROGRAMS is set, as in CI.
SYSTEM_PROGRAMS := $(CROSS_CXX) bindfs chromium clang++ ip nginx nsenter promtool qemu-aarch64 \
  unshare

.PHONY: serve test test-full test-slow test-emulated test-arm spills system-programs bench \
  bench-encoders gpu-wheels gpu-check lint lint-style format build clean

serve: build
	$(BIN)/stoker serve $(MODEL) $(ARGS)

# Lint, and the tests that are not marked `full`. mypy runs beside them, and reports at the end.
test: lint-style system-programs
	@mkdir -p build; { $(SLOW_LINT); } >build/lint.log 2>&1 & lint=$$!; \
	$(PYTEST) -m 'not full' $(ARGS); status=$$?; \
	wait $$lint || { cat build/lint.log; echo 'Lint failed: see `make lint`.'; status=1; }; \
	exit $$status

# All that `make test` leaves out.
test-full: test-slow test-emulated test-arm spills

# The tests marked `full`: whole grids of options, every parallel layout, Ray, nginx and promtool.
test-slow: .venv/.dev build system-programs
	$(PYTEST) -m full $(ARGS)

CMAKE := cmake -S . -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS=-Werror
NANOBIND = -DPython_EXECUTABLE=$(abspath $(BIN))/python \
  -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
KERNEL_TESTS := tests/worker/test_golden.py tests/ops

# Tests the kernels for AVX-512, AVX-VNNI and AMX, with their instructions emulated in AVX2. The
# extension is built and loaded in build/emulated, so the installed one stays as it is.
test-emulated: .venv/.dev build
ifeq ($(shell uname -m),x86_64)
	$(CMAKE) -B build/emulated -DSTOKER_EMULATE=ON $(NANOBIND)
	cmake --build build/emulated
	$(BIN)/python -m pytest -p tests.support.emulated_kernels -n 2 -k 'avx512 or avx_vnni or amx' \
	  $(KERNEL_TESTS) $(ARGS)
else
	@echo "Skipped test-emulated: it needs an x86-64 processor."
endif

# Builds the extension for 64-bit Arm, and runs the kernels' tests on an Arm Python under QEMU.
test-arm: .venv/.dev system-programs
ifneq ($(and $(shell command -v $(CROSS_CXX)),$(shell command -v qemu-aarch64)),)
	PYTHON=$(abspath $(BIN))/python tests/arm/run build/aarch64 $(ARGS)
else
	@echo "Skipped test-arm: it needs $(CROSS_CXX) and qemu-aarch64."
endif

# Compiles the kernels with GCC and with clang, and fails if a hot loop spills registers.
spills: .venv/.tools system-programs
	@set -e; for compiler in g++ clang++; do \
	  command -v $$compiler >/dev/null || { echo "Skipped $$compiler: it is not on PATH."; continue; }; \
	  $(CMAKE) -B build/spills/$$compiler -DCMAKE_CXX_COMPILER=$$compiler -DSTOKER_PYTHON=OFF \
	    -DSTOKER_KEEP_ASSEMBLY=ON; \
	  cmake --build build/spills/$$compiler; \
	  $(BIN)/python csrc/check_spills.py build/spills/$$compiler; \
	done

system-programs:
ifdef REQUIRE_SYSTEM_PROGRAMS
	@for program in $(SYSTEM_PROGRAMS); do \
	  command -v $$program >/dev/null || { echo "$$program is not on PATH."; exit 1; }; \
	done
endif

# Text generation, and then the encoders unless there are ARGS.
bench: .venv/.dev build
	$(BIN)/python benchmarks/peers.py $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-encoders)

ENCODER_PEERS := build/encoder-peers

bench-encoders: .venv/.dev build $(ENCODER_PEERS)/.installed
	$(ENCODER_PEERS)/bin/python benchmarks/encoders.py $(ARGS)

# The peers get an environment of their own, which also sees the project's.
$(ENCODER_PEERS)/.installed: | .venv/.dev
	$(BIN)/python -m venv $(ENCODER_PEERS)
	for site in .venv/lib/*/site-packages; do \
	  echo "import site; site.addsitedir('$$PWD/$$site')" >$(ENCODER_PEERS)/$${site#.venv/}/stoker.pth; \
	done
	$(ENCODER_PEERS)/$(PIP:.venv/%=%) nncf onnx onnxruntime openvino
	$(ENCODER_PEERS)/bin/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@

# What gpu-check needs beyond torch, Triton and transformers. It needs nothing compiled.
WHEELS := aiohttp blake3 httptools jsonschema llguidance msgspec pillow prometheus_client psutil \
  rich starlette uvicorn uvloop hypothesis openai pytest pytest-timeout pytest-xdist
GPU_PYTHON ?= $(if $(wildcard .venv/.dev),$(BIN)/python,$(PYTHON))
GPU_RESULTS ?= build/gpu-check
ON_GPU ?= 1

# For a GPU machine with no network: run this elsewhere, and take .wheels along.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --dest .wheels --only-binary :all: --python-version 3.12 \
	  $(foreach glibc,2_31 2_28 2_27 2_17,--platform manylinux_$(glibc)_x86_64) \
	  --platform manylinux2014_x86_64 $(WHEELS)

# With ON_GPU= it does a dry run on Triton's interpreter. The second stage runs even if the first fails.
gpu-check:
	status=0; for stage in works timings; do \
	  $(GPU_PYTHON) benchmarks/gpu.py $$stage $(GPU_RESULTS) $(if $(ON_GPU),,--rehearse) || status=1; \
	done; exit $$status

lint: lint-style
	$(SLOW_LINT)

lint-style: .venv/.dev build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/.dev
	$(BIN)/clang-format -i $(NATIVE)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix --output-format concise .

build: .venv/.built

clean:
	rm -rf .venv build

.venv/.tools: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Stoker needs Python 3.11 or later: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --upgrade pip scikit-build-core nanobind cmake ninja
	touch $@

.venv/.built: .venv/.tools pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Installing dependencies and compiling the kernels; the first time takes a few minutes."
	$(PIP) $(EDITABLE) .
	touch $@

.venv/.dev: .venv/.tools pyproject.toml | .venv/.built
	$(PIP) $(EDITABLE) '.[dev]'
	touch $@
