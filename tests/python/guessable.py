"""Finds out whether `tilewright quantize` can do without transformers for a type of model."""

import json
import re

from compressed_tensors.utils.match import is_match
from torch import nn

from tilewright._checkpoint import map_tensors
from tilewright._checkpoint.guessed_architecture import GuessedArchitecture
from tilewright._checkpoint.selection import select
from tilewright._checkpoint.settings import is_closed
from tilewright.torch._models.built_architecture import built_architecture


class _Trusted(GuessedArchitecture):
    """Goes by the names, whether or not the model's type is listed yet."""

    def _is_known(self, types):
        return True


def _written(selection):
    packed = {name: (p.keys, p.transposed, p.is_gpt_oss) for name, p in selection.packed.items()}
    return packed, selection.tied


def _expected_formats(settings, skeleton):
    """The formats in which compressed-tensors expects each layer of the model."""
    groups = settings.get("config_groups", {}).values()
    return {
        name: [g["format"] for g in groups if is_match(name, m, g["targets"], settings["ignore"])]
        for name, m in skeleton.named_modules()
        if isinstance(m, nn.Linear | nn.Embedding)
    }


def is_guessable(folder, format, embeddings):
    """Whether names alone give the checkpoint that transformers' model gives, whatever is kept."""
    tensors, file = map_tensors(folder), folder / "config.json"
    guessed = _Trusted(tensors, json.loads(file.read_text()), format)
    built = built_architecture(file, guessed)
    if embeddings and guessed._is_tied is None:
        return False

    def outcome(architecture, keep):
        selection = select(tensors, architecture, keep, format, embeddings)
        settings = architecture.settings(selection, selection.formats())
        expected = _expected_formats(settings, built.names.skeleton)
        return _written(selection), is_closed(settings), expected

    packed = select(tensors, built, (), format, embeddings).packed
    one_of_each = {re.sub("[0-9]+", "", name): name for name in packed}
    keeps = [(), *([name] for name in one_of_each.values())]
    return bool(packed) and all(outcome(guessed, keep) == outcome(built, keep) for keep in keeps)
