"""The few methods of a transformers model that its quantiser interface has no hook for.

A model with packed layers becomes an instance of a subclass of its own class, with the same name.
"""

import inspect
import os
from functools import cache
from pathlib import Path
from typing import Any, cast

from torch import nn

from tilewright.torch._models.packed import PackedLayer
from tilewright.torch._models.staged_save import staged_checkpoint

_Base: Any = object  # At run time, the model's own class follows this one among the bases.


class PackedModel(_Base):  # type: ignore[misc]
    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> Any:
        """As in transformers, but a full disk or a kill leaves the old checkpoint or the new."""
        save = super().save_pretrained
        saving = getattr(getattr(self, "hf_quantizer", None), "saving", None)
        if saving is None:  # Someone has made a dense model with `type(model)`.
            return save(save_directory, *args, **kwargs)
        call = inspect.signature(save).bind(save_directory, *args, **kwargs)
        options, folder = call.arguments, Path(save_directory)
        options["save_original_format"] = False  # The quantiser gives each tensor its key.
        if options.get("push_to_hub"):  # transformers would name it after the staged folder.
            options.setdefault("kwargs", {}).setdefault("repo_id", folder.name)
        writes_files = options.get("is_main_process", True)
        if hasattr(self, "should_save_on_this_rank"):  # Older releases lack it.
            writes_files = self.should_save_on_this_rank(writes_files)
        with saving(self, folder, options.get("state_dict")) as details:
            if not writes_files:
                return save(*call.args, **call.kwargs)  # It writes nothing, but joins barriers.
            with staged_checkpoint(folder, options.get("variant")) as staged:
                details.staged, options["save_directory"] = staged, os.fspath(staged)
                return save(*call.args, **call.kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """transformers could resize one of the two, and then fail at the other."""
        layers = self.get_input_embeddings(), self.get_output_embeddings()
        if not any(isinstance(getattr(m, "base_layer", m), PackedLayer) for m in layers):
            return super().resize_token_embeddings(*args, **kwargs)
        if any((*args[:2], kwargs.get("new_num_tokens"), kwargs.get("pad_to_multiple_of"))):
            raise NotImplementedError(
                "resize_token_embeddings: the embedding or the head is packed, so it cannot "
                "change its size; resize the original model, and quantise that"
            )
        return self.get_input_embeddings()

    def get_parameter(self, target: str) -> Any:
        """`tie_weights` asks for a weight by name, and a packed linear layer's is no parameter."""
        module, _, name = target.rpartition(".")
        layer = self.get_submodule(module)
        if isinstance(layer, PackedLayer) and name in layer._placeholders:
            return layer._parameters.get(name, getattr(layer, name))
        return super().get_parameter(target)

    # transformers refuses these two for any quantised model, but packed bytes are safe from them.
    half = nn.Module.half
    float = nn.Module.float

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """pickle finds a class by its name, which leads to transformers' own."""
        kind = type(self)
        return _blank, (vars(kind).get("_dense_class", kind),), self.__getstate__()


@cache
def packed_class(kind: Any) -> type:
    if issubclass(kind, PackedModel):
        return cast(type, kind)
    identity = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
    }
    return type(kind.__name__, (PackedModel, kind), identity | {"_dense_class": kind})


def _blank(kind: type) -> object:
    return object.__new__(packed_class(kind))
