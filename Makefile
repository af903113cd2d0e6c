# Every target sets up what it needs. `make help` lists them.
PYTHON ?= python3
CONDA ?= micromamba
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/torchtrace-dev
CLANG ?= clang++-19
FUZZ_SECONDS ?= 60
FUZZERS ?= graph_text ir_text log_settings bytecode

# The other Pythons, each with another release of conda-forge's CPU torch.
VERSIONS := 3.12 3.13 3.14
TORCH_FOR_3.12 := 2.13
TORCH_FOR_3.13 := 2.14.1
TORCH_FOR_3.14 := 2.10
# Each runs the tests that can tell it from .venv; tests/python/conftest.py has the marks.
OTHER_TESTS = not slow and not (any_python $(if $(filter-out 2.13,$(TORCH_FOR_$(VERSION))),and any_torch))

BIN := $(CURDIR)/.venv/bin
VENV := .venv/.complete
# A worker for each core. Their idle threads must sleep, not spin.
PYTEST = OMP_WAIT_POLICY=passive $(1) -m pytest --numprocesses $(JOBS) --dist worksteal
CONDA_ENV = $(CACHE)/python$(VERSION)
CXX_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cuh' | sort)

export PATH := $(BIN):$(PATH)

# $(call configure,PYTHON,FOLDER) and $(call compile,FOLDER,TARGET)
configure = $(BIN)/cmake -S . -B $(2) -G Ninja -DPython_EXECUTABLE=$(1) --log-level=WARNING
compile = $(BIN)/cmake --build $(1) --parallel $(JOBS) --target $(2)

.PHONY: help demo build test test-cpp test-slow test-python test-pythons test-install lint format benchmark clean
.PHONY: simulated-gpu test-simulated-gpu
.PHONY: docs sanitize sanitize-runtime fuzz lint-python lint-layers lint-cpp configure build-python system-packages

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-20s%s\n", $$1, $$2 }' Makefile

demo: build ## Run the first example
	$(BIN)/python examples/stubs.py

build: configure ## Build the extension into torchtrace/, and compile the Python there as pip would
	$(call compile,build/dev,_C)
	$(BIN)/python -m compileall -q torchtrace

test-cpp: build ## Run the C++ tests
	$(call compile,build/dev,unit_tests)
	build/dev/unit_tests

test: test-cpp ## Run the C++ and the Python tests
	$(call PYTEST,$(BIN)/python) $(PYTEST_ARGS)

test-slow: build .venv/.slow ## Run the tests that take minutes or download a model
	$(BIN)/python -m pytest -m slow $(PYTEST_ARGS)

simulated-gpu: build build/cuda/.complete ## Set up tools/run_on_simulated_gpu.sh, which takes 5 GB
	$(call compile,build/dev,simulated_gpu)

test-simulated-gpu: simulated-gpu ## Run the tests that need a GPU, on a simulated one
	$(call PYTEST,bash tools/run_on_simulated_gpu.sh) -m gpu $(PYTEST_ARGS)

test-python: build-python ## Run the tests on VERSION=3.12, 3.13 or 3.14
	$(call compile,build/python$(VERSION),unit_tests)
	build/python$(VERSION)/unit_tests
	$(call PYTEST,$(CONDA_ENV)/bin/python) -m "$(OTHER_TESTS)" $(PYTEST_ARGS)

test-pythons: ## Run the tests on each of those versions
	for version in $(VERSIONS); do $(MAKE) test-python VERSION=$$version || exit; done

test-install: $(VENV) system-packages ## Install in each supported way, or in WAYS="wheel uv"
	CONDA=$(CONDA) CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python tools/check_installs.py $(WAYS)

sanitize: $(VENV) system-packages ## Run the C++ tests and the conformance cases under ASan and UBSan
	$(call configure,$(BIN)/python,build/sanitize) -DTORCHTRACE_SANITIZE=ON \
	  -DTORCHTRACE_OUTPUT_DIR=$(CURDIR)/build/sanitize/torchtrace
	$(call compile,build/sanitize,_C unit_tests)
	bash tools/run_sanitized.sh $(BIN)/python build/sanitize $(PYTEST_ARGS)

sanitize-runtime: build ## Run the native backend's tests with only that under the sanitizers
	$(call compile,build/dev,_C_sanitized)
	bash tools/run_sanitized.sh $(BIN)/python build/dev/sanitized --numprocesses $(JOBS) \
	  $(patsubst %,tests/python/test_%.py,fusion native cpu_layers segments stores freezing) -k "not older_cpus"

fuzz: $(VENV) system-packages ## Run each of FUZZERS under libFuzzer for FUZZ_SECONDS
	@command -v $(CLANG) >/dev/null || bash tools/install_system_packages.sh clang-19 libclang-rt-19-dev llvm-19
	@command -v $(CLANG) >/dev/null || { echo "Install clang 16 or newer with libFuzzer, and set CLANG."; false; }
	$(call configure,$(BIN)/python,build/fuzz) -DCMAKE_CXX_COMPILER=$(CLANG) -DTORCHTRACE_FUZZ=ON
	$(call compile,build/fuzz,$(FUZZERS:%=fuzz_%))
	for name in $(FUZZERS); do mkdir -p build/fuzz/corpus/$$name && \
	  build/fuzz/fuzz_$$name -max_total_time=$(FUZZ_SECONDS) -timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1 \
	    -artifact_prefix=build/fuzz/$$name- build/fuzz/corpus/$$name tests/fuzz/seeds/$$name || exit; done

lint: lint-python lint-layers lint-cpp ## Check formatting, types, includes and common mistakes

lint-python: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-layers:
	$(PYTHON) tools/check_layers.py

lint-cpp: $(VENV) system-packages
	$(call configure,$(BIN)/python,build/lint) -DTORCHTRACE_FILE_BY_FILE=ON
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	@echo clang-tidy; echo $(filter %.cpp,$(CXX_FILES)) | xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy -p build/lint --quiet

docs: build ## Write the API reference and draw the chart
	$(BIN)/python tools/write_api.py
	$(BIN)/python tools/draw_chart.py

format: $(VENV) ## Format all code
	$(BIN)/ruff check --select I --fix --quiet .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

benchmark: build ## Compare the cost of capture with torch.compile's, and of awkward programs with eager's
	$(BIN)/python benchmarks/compare.py capture MODELS --require first_call=10 overhead=3
	PYTHONPATH=. $(BIN)/python tests/conformance/run.py --cases benchmarks/costs --backend native

clean: ## Remove what was built; keep the environments
	rm -rf build dist *.egg-info torchtrace/*.so torchtrace/*.so.torch

configure: $(VENV) system-packages
	$(call configure,$(BIN)/python,build/dev)

build-python: $(VENV) system-packages $(CONDA_ENV)/.complete
	$(call configure,$(CONDA_ENV)/bin/python,build/python$(VERSION))
	$(call compile,build/python$(VERSION),_C)

system-packages:
	@bash tools/install_system_packages.sh

# The .pth file lets .venv's Python import the checkout from any folder.
$(VENV): requirements-dev.txt requirements-test.txt
	@$(PYTHON) -c 'import runpy, sys; sys.exit(runpy.run_path("torchtrace/_base/compatibility.py")["python_problem"]())'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	echo "$(CURDIR)" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/checkout.pth"
	touch $@

.venv/.slow: requirements-slow.txt $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -r requirements-slow.txt
	touch $@

# The same release as .venv's. With ===, no CPU build can stand in for it.
build/cuda/.complete: requirements-dev.txt | $(VENV)
	rm -rf build/cuda/packages
	$(BIN)/python -m pip install --quiet --target build/cuda/packages "$$(sed -n 's/^torch==/torch===/p' $<)"
	touch $@

$(CONDA_ENV)/.complete: requirements-test.txt
	$(if $(TORCH_FOR_$(VERSION)),,$(error Set VERSION to one of $(VERSIONS)))
	$(if $(shell command -v $(CONDA)),,$(error $(CONDA) is not installed. Install it, or set CONDA=conda))
	rm -rf "$(CONDA_ENV)"
	$(CONDA) create --quiet --yes --prefix "$(CONDA_ENV)" --override-channels --channel conda-forge \
	  python=$(VERSION) "pytorch=$(TORCH_FOR_$(VERSION))=cpu_*" numpy pip
	$(CONDA_ENV)/bin/python -m pip install --quiet -r requirements-test.txt
	touch $@
