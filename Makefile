# `make demo` and `make test` set up all they need in .venv. See the README.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet
export PATH := $(BIN):$(PATH)
export CMAKE_GENERATOR := Ninja

# pip builds here with the tools in .venv, so that a second build compiles only what changed.
BUILD := build/python
INSTALL = $(PIP) --no-build-isolation --config-settings=build-dir=$(BUILD) \
          --config-settings=cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

# CUDA doubles the wait for a first demo, so that leaves it out unless there is an NVIDIA driver.
ifeq ($(wildcard $(BUILD))$(shell command -v nvidia-smi),)
demo: BUILD := build/demo
demo: INSTALL += --config-settings=cmake.define.TILEWRIGHT_CUDA=OFF
endif

.PHONY: demo test test-python test-cpp lint format clean

demo: .venv/tools
	$(INSTALL) .
	$(BIN)/tilewright demo

test: test-cpp test-python

test-python: .venv/tools
	$(INSTALL) '.[test]'
	$(BIN)/pytest

test-cpp: .venv/tools
	$(BIN)/cmake --preset test
	$(BIN)/cmake --build --preset test
	$(BIN)/ctest --preset test

lint: .venv/tools
	$(INSTALL) '.[test,lint]'
	$(BIN)/cmake --preset test
	$(BIN)/python tools/lint.py

format: .venv/tools
	$(INSTALL) '.[lint]'
	$(BIN)/python tools/lint.py --format

clean:
	rm -rf build

.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=23.1' 'cmake>=3.25' ninja 'scikit-build-core>=0.11' 'nanobind>=2.9'
	touch $@
