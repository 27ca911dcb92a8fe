"""Remembering what was made from a graph, so that it is sorted once for all layers and steps.

Tensors are recognised by their contents. An address and a version number would be quicker, but
they miss writes through NumPy or `.data`, and the equal tensors that many layers make in each call.

The layers own the entries, so all of them are freed with the model. No layer has an attribute for
them, which keeps them out of copies and pickles.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from tilewright._types import Result

MOST_ENTRIES = 8
"""For one layer. That is enough for a training, a validation and a test graph."""

Arguments = tuple[Any, ...]


class _Entry:
    """The result of one call, with copies of the call's tensors."""

    def __init__(self, make: Callable[..., Any], arguments: Arguments) -> None:
        # Tensors that were made in inference mode could not serve a later training step.
        with torch.inference_mode(False), torch.no_grad():
            self.arguments = tuple(a.clone() if isinstance(a, Tensor) else a for a in arguments)
            self.result = make(*self.arguments)
        self._storages: list[ref[torch.UntypedStorage]] = []

    def holds(self, arguments: Arguments) -> bool:
        pairs = zip(self.arguments, arguments, strict=True)
        return all(torch.equal(kept, given) for kept, given in pairs if isinstance(kept, Tensor))

    def note_use(self, arguments: Arguments) -> None:
        # A storage outlives the views of it that layers take, such as `edge_index[1]`.
        self._storages = [ref(a.untyped_storage()) for a in arguments if isinstance(a, Tensor)]

    def is_orphan(self) -> bool:
        """Whether a tensor that it last served has been freed."""
        return any(storage() is None for storage in self._storages)


def _outline(argument: object) -> object:
    """All that is compared of an argument, except a tensor's contents."""
    if not isinstance(argument, Tensor):
        return argument
    # On another stream, an entry's tensors might be read before they were written.
    place = torch.cuda.current_stream(argument.device) if argument.is_cuda else argument.device
    return argument.shape, argument.dtype, place


_lock = threading.RLock()
_outlines: WeakKeyDictionary[_Entry, list[object]] = WeakKeyDictionary()
"""Every entry of every layer."""
_owned: WeakKeyDictionary[nn.Module, list[_Entry]] = WeakKeyDictionary()
"""Each layer's entries, with the most recently used one first."""


def _worth_keeping(entries: list[_Entry]) -> list[_Entry]:
    """Most orphans are past mini-batches, but the latest may be one that a layer keeps remaking."""
    orphans = [entry for entry in entries if entry.is_orphan()]
    return [entry for entry in entries if entry not in orphans[1:]]


def remembered(owner: nn.Module, make: Callable[..., Result], *arguments: object) -> Result:
    """`make(*arguments)`, or its earlier result for equal arguments. No gradient passes through."""
    outline = [make, *map(_outline, arguments)]
    with _lock:
        own = _owned.setdefault(owner, [])
        candidates = (e for e in dict.fromkeys([*own, *_outlines]) if _outlines[e] == outline)
        entry = next((candidate for candidate in candidates if candidate.holds(arguments)), None)
        if entry is None:
            entry = _Entry(make, arguments)
            _outlines[entry] = outline
        entry.note_use(arguments)
        if entry in own:
            own.remove(entry)
        else:
            own[:] = _worth_keeping(own)[: MOST_ENTRIES - 1]
        own.insert(0, entry)
    result: Result = entry.result
    return result
