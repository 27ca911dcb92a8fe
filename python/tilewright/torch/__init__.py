"""What tilewright adds to PyTorch itself. Importing it registers the operators."""

__all__: list[str] = []
