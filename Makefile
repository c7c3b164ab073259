# docs/building.md describes these targets and their settings.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch>=2.10
OUT ?= build/gpu-check
ARM_CXX ?= aarch64-linux-gnu-g++

BIN := $(abspath $(VENV))/bin
PIP_INSTALL := "$(BIN)/python" -m pip install
QUICK_TESTS := $(addprefix tests/,functions graph nn ops saved test_architecture.py \
	tooling/test_operations.py tooling/test_checkpointing.py tooling/test_saved_for_backward.py)
SANITIZED := build/sanitized
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_TESTS := tests/ops/test_kernels.py tests/ops/test_dense_product.py \
	tests/ops/test_preparation.py tests/ops/test_convolution.py tests/ops/test_attention_blocks.py \
	tests/ops/test_batch_norm.py tests/functions/test_validation.py tests/saved/test_serialization.py
# Python itself is not instrumented, so ASan is preloaded, with libstdc++ for it to find the
# exception machinery. The leak check is off because Python and torch leave memory allocated at exit.
# An abort has pytest print the test's traceback.
SANITIZED_PYTEST = UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1 \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:abort_on_error=1:$(MORE_ASAN_OPTIONS) \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	"$(BIN)/python" -m pytest --capture=sys

ifdef ARCH
export TORCH_CUDA_ARCH_LIST := $(ARCH)
endif

.PHONY: demo test test-quick build wheel venv lint bench gpu-check gpu-sweep test-sanitizers \
	test-emulator test-arm clean
.NOTPARALLEL:

demo: build
	"$(BIN)/python" -m gcnkern

test: build $(VENV)/.extra-test
	"$(BIN)/python" -m pytest $(ARGS)

# The core of the package without the compilers, the emulator and the baseline instruction set.
test-quick: build $(VENV)/.extra-test
	"$(BIN)/python" -m pytest -m "not slow" -k "not emulated and not baseline" $(QUICK_TESTS) $(ARGS)

bench: build $(VENV)/.extra-bench
	"$(BIN)/python" -m bench $(ARGS)

build: $(VENV)/.requirements
	"$(BIN)/python" setup.py --quiet build_ext --inplace
	@$(MAKE) --no-print-directory --silent $(VENV)/.editable

wheel: $(VENV)/.extra-wheel
	"$(BIN)/python" -m csrc.buildtools.wheel

venv: $(VENV)/.requirements $(EXTRAS:%=$(VENV)/.extra-%)

lint: $(VENV)/.extra-dev $(VENV)/.extra-test
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	find csrc tests bench -type f \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) \
		-exec "$(BIN)/clang-format" --dry-run --Werror {} +

# These two use the Python and packages that are already there, and need no network.
gpu-check:
	$(PYTHON) -m bench.gpu --out "$(OUT)" $(ARGS)

gpu-sweep:
	$(PYTHON) -m bench.gpu --out "$(OUT)" --sweep $(ARGS)

# Works on a copy of the package, so the checkout keeps its fast library. Optimising the
# instrumented kernels would take longer than it saves.
test-sanitizers: $(VENV)/.extra-test
	rm -rf $(SANITIZED)
	mkdir -p $(SANITIZED)
	cp -R tests bench pyproject.toml $(SANITIZED)
	GCNKERN_CUDA=0 CXXFLAGS="$(SANITIZE) -O0 -g1" LDFLAGS="$(SANITIZE)" \
		"$(BIN)/python" setup.py --quiet build --build-lib $(SANITIZED)
	cd $(SANITIZED) && $(SANITIZED_PYTEST) -k "not emulated" $(or $(ARGS),$(SANITIZED_TESTS))

# The emulator notices the sanitizers, and compiles the CUDA kernels with them. Its threads switch
# stacks, and a small quarantine keeps their many allocations in the cache.
test-emulator: MORE_ASAN_OPTIONS = detect_stack_use_after_return=0:quarantine_size_mb=32
test-emulator: build $(VENV)/.extra-test
	$(SANITIZED_PYTEST) -m sanitized tests/cuda $(ARGS)

test-arm: build/arm/kernel_tests
	qemu-aarch64 $<

ARM_SOURCES := $(filter-out %/binding.cpp,$(wildcard csrc/cpu/*.cpp)) $(wildcard tests/arm/*.cpp)
ARM_OBJECTS := $(ARM_SOURCES:%.cpp=build/arm/%.o)
-include $(ARM_OBJECTS:.o=.d)

build/arm/kernel_tests: $(ARM_OBJECTS)
	$(ARM_CXX) -pthread -static $^ -o $@

build/arm/%.o: %.cpp
	@mkdir -p $(@D)
	$(ARM_CXX) -std=c++17 -O3 -Icsrc -ffp-contract=off -DGCNKERN_ISA=neon -Wall -Wextra -Werror \
		-MMD -MP -c $< -o $@

clean:
	rm -rf build dist *.egg-info gcnkern/*.so gcnkern/_build.json
	rm -rf .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.requirements: pyproject.toml
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	$(PIP_INSTALL) "$(TORCH)" numpy scipy "setuptools>=70.1" ninja "pybind11>=2.13" \
		'tomli; python_version < "3.11"'
	touch $@

# Lets scripts outside the root, such as the examples, import the checkout.
$(VENV)/.editable: $(VENV)/.requirements
	$(PIP_INSTALL) --quiet --no-build-isolation --no-deps --editable .
	touch $@

# Asking pip for ".[extra]" would also build the kernels, which linting has no need of.
$(VENV)/.extra-%: $(VENV)/.requirements
	"$(BIN)/python" -m csrc.buildtools.extras $* > $@.txt
	$(PIP_INSTALL) --requirement $@.txt
	touch $@
