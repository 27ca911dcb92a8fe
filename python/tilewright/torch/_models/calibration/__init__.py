"""Chooses a model's codes, scales and formats by what they do to its results on sample inputs."""
