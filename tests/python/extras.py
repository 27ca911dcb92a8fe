"""The packages of the `test` extra that a GPU machine without a network may lack.

A test that lacks one fails, unless TILEWRIGHT_SKIP_MISSING is set.
"""

import os
from importlib.util import find_spec

import pytest

_MAY_LACK = {"compressed_tensors", "gguf", "matplotlib", "peft", "torch_geometric", "torchao"}
_MAY_LACK |= {"accelerate", "lightning", "transformers"}


def _skip_if_allowed(package):
    if os.environ.get("TILEWRIGHT_SKIP_MISSING") and package in _MAY_LACK:
        pytest.skip(f"needs {package}", allow_module_level=True)


def needs(package):
    """For a test whose file does not import the package."""
    if not find_spec(package):
        _skip_if_allowed(package)
        pytest.fail(f"needs {package}: pip install '.[test]'")


class SkippableModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                package = error.__cause__.name.partition(".")[0]
                if not find_spec(package):
                    _skip_if_allowed(package)
            raise
