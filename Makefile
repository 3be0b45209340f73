# make demo        train a U-Net on a brain, as it is, accelerated, and with BPCA
# make test        the quick tests; ARGS goes to pytest
# make test-native the tests that compile: emulated Triton and CUDA, sanitizers, nvcc, Inductor
# make test-full   both, and the slow sweeps
# make test-oldest the kernels, and what they assume of PyTorch, on the oldest one that is supported
# make lint        ruff, mypy, import-linter and clang-format
# make docs        the manual as a site, in build/site
# make gpu-check   GPU tests, compute-sanitizer and benchmarks; offline, with the Python on the PATH

PYTHON ?= python3
VENV ?= .venv
ARGS ?=

IN_VENV = PATH="$(abspath $(VENV))/bin:$$PATH"
NATIVE := $(wildcard csrc/*/* tests/emulator/*.h tests/emulator/*.cpp)
# Each worker's PyTorch keeps its threads, which must sleep rather than spin while others work.
PYTEST = $(IN_VENV) OMP_WAIT_POLICY=passive python -m pytest -n auto --maxprocesses 8

.PHONY: demo test test-native test-full test-oldest lint docs install gpu-check

demo: $(VENV)/installed-recipes
	$(IN_VENV) hpkern demo --overwrite $(ARGS)

test: install
	$(PYTEST) -m "not slow and not native" $(ARGS)

test-native: install
	$(PYTEST) -m "native and not slow" $(ARGS)

test-full: install
	$(PYTEST) -m "" $(ARGS)

test-oldest:
	$(PYTHON) -m venv build/oldest
	HPKERN_PORTABLE=OFF build/oldest/bin/pip install . "torch==2.11.*" \
		hypothesis monai onnxruntime onnxscript pybind11 pytest
	build/oldest/bin/hpkern check --backend cpu
	build/oldest/bin/python -m pytest -m "not slow and not native" $(ARGS) \
		tests/runtime tests/contract tests/ops/bpca tests/nn/test_pooling.py

lint: install
	$(IN_VENV) ruff format --check .
	$(IN_VENV) ruff check .
	$(IN_VENV) mypy hpkern
	$(IN_VENV) lint-imports
	$(IN_VENV) clang-format --dry-run --Werror $(NATIVE)

docs: install
	$(IN_VENV) mkdocs build

install: $(VENV)/installed-recipes,slides,dev

gpu-check:
	$(PYTHON) -m tests.gpu_check $(ARGS)

# Installing without isolation also applies to dependencies that ship only as source, such as
# grad-cam, and those need a setuptools that can build wheels.
$(VENV)/build-tools:
	$(PYTHON) -m venv $(VENV)
	$(IN_VENV) python -m pip install scikit-build-core pybind11 cmake ninja "setuptools>=70.1"
	touch $@

# The demo needs only the kernels that this machine runs. The tests need all of them.
$(VENV)/installed-recipes: export HPKERN_PORTABLE = OFF

# The stem names the extras. Without isolation, build/ is reused and only changes are compiled.
$(VENV)/installed-recipes $(VENV)/installed-recipes,slides,dev: $(VENV)/installed-%: \
		$(VENV)/build-tools pyproject.toml CMakeLists.txt $(wildcard csrc/*/*)
	$(IN_VENV) python -m pip install --no-build-isolation --editable ".[$*]"
	touch $@ $(VENV)/installed-recipes
