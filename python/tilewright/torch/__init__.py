"""What tilewright adds to PyTorch itself. Importing it registers the operators."""

from tilewright.torch import _scatter as _scatter

__all__: list[str] = []
