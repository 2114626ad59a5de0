PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
NATIVE := $(wildcard csrc/*.cpp csrc/*.h csrc/simd/* benchmarks/*.cpp)
# The environment's own cmake and ninja serve where the machine has none.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: serve test bench lint format build cross test-avx512 test-layouts gpu-check gpu-wheels clean

serve: build
	$(BIN)/stoker serve $(MODEL) $(ARGS)

# Hundreds of processes start, and where Python may not write bytecode each would compile anew.
# Files run in their own order: by count of tests, the few slow ones would come last, on one core.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Every family in every layout, and every fault of every rank.
test-layouts: .venv/.dev build
	WHOLE_GRID=1 $(BIN)/pytest tests/scaling tests/store/test_serving.py $(ARGS)

bench: .venv/.dev build
	$(BIN)/python benchmarks/peers.py $(ARGS)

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

# With ON_GPU= it rehearses on Triton's interpreter. The second stage runs even if the first fails.
gpu-check:
	status=0; for stage in works timings; do \
	  $(GPU_PYTHON) benchmarks/gpu.py $$stage $(GPU_RESULTS) $(if $(ON_GPU),,--rehearse) || status=1; \
	done; exit $$status

lint: .venv/.dev build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/.dev
	$(BIN)/clang-format -i $(NATIVE)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix --output-format concise .

build: .venv/.built

# Compiles the kernels for 64-bit Arm. Needs aarch64-linux-gnu-g++.
cross: .venv/.tools
	cmake -S . -B build/aarch64 -G Ninja -DCMAKE_BUILD_TYPE=Release -DSTOKER_PYTHON=OFF \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS=-Werror
	cmake --build build/aarch64

# Runs the AVX-512 kernels' tiles and layouts on a machine that has only AVX2.
test-avx512: .venv/.dev
	$(PIP) --no-build-isolation --editable . \
	  -C build-dir=build/emulated -C cmake.define.STOKER_EMULATE_AVX512=ON
	rm -f .venv/.built
	$(BIN)/pytest tests/ops -k avx512; status=$$?; $(MAKE) build; exit $$status

clean:
	rm -rf .venv build

.venv/.tools: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Stoker needs Python 3.11 or later: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --upgrade pip scikit-build-core nanobind cmake ninja
	touch $@

.venv/.built: .venv/.tools pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Installing dependencies and compiling the kernels; the first time takes a few minutes."
	$(PIP) --no-build-isolation --editable .
	touch $@

.venv/.dev: .venv/.tools pyproject.toml | .venv/.built
	$(PIP) --no-build-isolation --editable '.[dev]'
	touch $@
