"""Models whose MXFP4 weights stay packed. Only `from_pretrained` imports transformers."""
