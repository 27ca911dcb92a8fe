"""Finds out whether `tilewright quantize` can do without transformers for a type of model."""

import json
import re

from compressed_tensors.utils.match import match_name
from torch import nn

from tilewright._checkpoint import map_tensors
from tilewright._checkpoint.guessed_architecture import GuessedArchitecture
from tilewright._checkpoint.selection import select
from tilewright._checkpoint.settings import is_closed
from tilewright.torch._models.built_architecture import built_architecture


def _written(selection):
    return {name: (p.keys, p.transposed, p.layout) for name, p in selection.packed.items()}


def _ignored(settings, skeleton):
    linears = [name for name, module in skeleton.named_modules() if isinstance(module, nn.Linear)]
    patterns = settings.get("ignore", ())
    return {name for name in linears if any(match_name(name, pattern) for pattern in patterns)}


def is_guessable(folder):
    """Whether names alone give the checkpoint that transformers' model gives, whatever is kept."""
    tensors, file = map_tensors(folder), folder / "config.json"
    guessed = GuessedArchitecture(tensors, json.loads(file.read_text())["model_type"], is_sure=True)
    built = built_architecture(file, guessed)

    def agree(keep):
        ours, theirs = select(tensors, guessed, keep), select(tensors, built, keep)
        settings = guessed.settings(ours), built.settings(theirs)
        ignored = [_ignored(each, built.names.skeleton) for each in settings]
        is_alike = is_closed(settings[0]) == is_closed(settings[1]) and ignored[0] == ignored[1]
        return is_alike and _written(ours) == _written(theirs)

    one_of_each = {re.sub("[0-9]+", "", name): name for name in select(tensors, built, ()).packed}
    return bool(one_of_each) and all(map(agree, [(), *([name] for name in one_of_each.values())]))
