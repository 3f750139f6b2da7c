PYTHON ?= python3
DIST ?= dist
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/kernels/*)
CPP := $(filter-out CMakeLists.txt,$(NATIVE)) $(wildcard tests/native/*.cpp tests/native/*.h)
BUILD := $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/dev

.PHONY: chat test test-full gpu-check wheel lint format

chat: .venv/.base
	@$(BIN)/forerun chat $(ARGS)

# One torch thread for each worker: more would spin while they wait for the other's core.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

test-full: test
	$(BIN)/pip install --quiet 'ray[data]>=2.50' 'lm-eval[api]' accelerate uv ziglang==0.17.1
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --timeout 1800 -m slow

# It installs nothing, so that it runs with no network and with the machine's own torch.
gpu-check:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# The wheel is built from the source distribution, which shows that it is whole.
wheel: .venv/.tools
	$(BIN)/pip install --quiet build auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir $(DIST) build/wheel/*.whl
	cp build/wheel/*.tar.gz $(DIST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

.venv/.tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=23.1' scikit-build-core nanobind cmake ninja
	@touch $@

.venv/.base: .venv/.tools pyproject.toml $(NATIVE)
	@echo "Building Forerun, which takes two or three minutes..."
	PATH="$(abspath $(BIN)):$$PATH" $(BUILD) -e '.[server]'
	@touch $@

# torch comes first and by itself: as another package's dependency it brings gigabytes of CUDA.
.venv/.dev: .venv/.tools pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet torch==2.13.0
	PATH="$(abspath $(BIN)):$$PATH" $(BUILD) -Ccmake.define.FORERUN_WERROR=ON -e '.[dev,server]'
	@touch $@ .venv/.base
