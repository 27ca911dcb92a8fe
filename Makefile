# `make demo` and `make test` set up all they need in .venv. See the README.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
export PATH := $(BIN):$(PATH)
export CMAKE_GENERATOR := Ninja
MAKEFLAGS += --no-print-directory

# pip builds in the C++ tests' folder with the tools in .venv, so the library is compiled once, and
# a second build compiles only what changed.
BUILD := build/test
INSTALL = $(PIP) --no-build-isolation --config-settings=build-dir=$(BUILD)

# A demo that cannot reuse that folder compiles only what this machine would run.
ifeq ($(wildcard $(BUILD)/src/python/_core*.so),)
demo: BUILD := build/demo
demo: INSTALL += --config-settings=cmake.define.TILEWRIGHT_THIS_CPU=ON
ifeq ($(shell command -v nvidia-smi),)
demo: INSTALL += --config-settings=cmake.define.TILEWRIGHT_CUDA=OFF
else
demo: INSTALL += --config-settings=cmake.define.TILEWRIGHT_CUDA_ARCHITECTURES=native
endif
endif

.PHONY: demo test test-cpp test-python lint format clean

demo: .venv/tools
	$(INSTALL) --no-compile .
	$(BIN)/tilewright demo

# The tests' packages arrive while the compiler works.
test: .venv/tools
	$(MAKE) --jobs=2 test-cpp .venv/extra-test
	$(MAKE) test-python

test-cpp: .venv/tools
	$(BIN)/cmake --preset test
	MAKEFLAGS= $(BIN)/cmake --build --preset test  # or Ninja would obey the --jobs above
	$(BIN)/ctest --preset test

test-python: .venv/extra-test
	$(BIN)/cmake --preset test
	$(INSTALL) .
	$(BIN)/pytest

# clang-tidy starts hundreds of times, and with huge pages each spends less on filling its heap.
lint: .venv/extra-test .venv/extra-lint
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python tools/lint.py

format: .venv/extra-lint
	$(BIN)/python tools/lint.py --format

clean:
	rm -rf build

.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --no-compile 'pip>=23.1' 'cmake>=3.25' ninja 'scikit-build-core>=0.11' 'nanobind>=2.9'
	touch $@

# The packages of one extra in pyproject.toml. `pip install '.[test]'` would compile tilewright first.
.venv/extra-%: .venv/tools
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	  print(*project["dependencies"], *project["optional-dependencies"]["$*"], sep="\n")' >$@.txt
	$(PIP) --requirement $@.txt
	touch $@
