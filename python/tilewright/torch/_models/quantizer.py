"""Our side of transformers' quantiser interface, through which models are loaded and saved."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright._checkpoint import map_tensors, settings
from tilewright._checkpoint.files import visible_files
from tilewright._checkpoint.settings import Settings
from tilewright._mx import Precision
from tilewright.torch._models.choice import is_transformers_model
from tilewright.torch._models.config import skeleton_like
from tilewright.torch._models.dense import Gate, expert_gate
from tilewright.torch._models.model_class import PackedModel, packed_class
from tilewright.torch._models.names import Names, Tensors, saves_only_adapter, worth_saving
from tilewright.torch._models.origin import Origin, passed_over
from tilewright.torch._models.packed import holds_packed_layers
from tilewright.torch._models.ranks import Share
from tilewright.torch._models.replacement import Slots, replacement
from tilewright.torch._models.saving import checkpoint_of, require_saveable
from tilewright.torch._models.stored import StoredModel

METHOD = "tilewright"


@dataclass(frozen=True)
class Load:
    """The packed weights that `from_pretrained` wants in its model."""

    stored: StoredModel
    device: torch.device
    precision: Precision
    group: "distributed.ProcessGroup | None"

    def __deepcopy__(self, _: Any) -> "Load":
        return self  # transformers copies the config that carries it.


@register_quantization_config(METHOD)
class MXConfig(QuantizationConfigMixin):
    """It selects our quantiser in memory, and is written as the settings of a standard layout."""

    def __init__(self, settings: Settings, load: Load | None = None) -> None:
        self.quant_method: Any = METHOD
        self.settings, self.load = settings, load

    @classmethod
    def from_dict(cls, *_: Any, **__: Any) -> "MXConfig":
        raise ValueError("load this checkpoint with tilewright.torch.from_pretrained")

    def to_dict(self) -> Settings:
        return copy.deepcopy(self.settings)


@register_quantizer(METHOD)
class MXQuantizer(HfQuantizer):
    """Each transformers model that holds packed layers has one, as its `hf_quantizer`."""

    quantization_config: MXConfig
    is_trainable = True
    """With adapters. Trainer refuses a model that has none."""
    is_compileable = True

    def __init__(self, quantization_config: MXConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.origin = Origin()
        self._state_to_save: Tensors | None = None
        self._gates: dict[str, Gate | None] = {}

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """As plain attributes, the packed weights are neither loaded, allocated nor missed."""
        load = self.quantization_config.load
        for name, weights in load.stored.packed.items() if load else ():
            module = model.get_submodule(name)
            self._gates[name] = expert_gate(module)
            for leaf in weights:
                weight = getattr(module, leaf).detach()
                delattr(module, leaf)
                setattr(module, leaf, weight)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if load := self.quantization_config.load:
            self.origin, self.quantization_config.load = load.stored.origin, None
            slots = Slots(model)
            for name, weights in load.stored.packed.items():
                share = Share(next(iter(weights.values())).shape[0], load.group)
                own = [weight.run(share.start, share.stop) for weight in weights.values()]
                dense, gate = model.get_submodule(name), self._gates.pop(name)
                layer = replacement(dense, gate, own, share, load.precision)
                slots.replace(dense, layer.to(load.device))
                for leaf in weights:  # PyTorch would multiply with a meta weight, and not raise.
                    delattr(dense, leaf)
        for part in model.modules():  # A model inside another can be saved by itself.
            if is_transformers_model(type(part)) and holds_packed_layers(part):
                part.__class__ = packed_class(part.__class__)
                if not isinstance(getattr(part, "hf_quantizer", None), MXQuantizer):
                    part.hf_quantizer = MXQuantizer(MXConfig(settings.closed_to_all()))
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, **_: Any) -> tuple[Tensors | None, Any]:
        """transformers writes the config after this call, so it is made true here."""
        if saves_only_adapter(model):
            return self._state_to_save, {}
        state = model.state_dict() if self._state_to_save is None else self._state_to_save
        names = Names(skeleton_like(model))
        checkpoint = checkpoint_of(model, worth_saving(model, state), names, self.origin)
        model.config.quantization_config = MXConfig(checkpoint.settings)
        return checkpoint.tensors, {}

    @contextmanager
    def saving(self, model: Any, folder: Path, state: Tensors | None) -> Iterator[None]:
        """Tells the hook above what transformers does not: the caller's folder and `state_dict`."""
        if not saves_only_adapter(model):
            require_saveable(model)
        if not self.origin.places and _was_loaded_from(model, folder):
            # transformers loaded it, and the tensors that it passed over are about to be replaced.
            unused = passed_over(Names(skeleton_like(model)), map_tensors(folder, "c"))
            self.origin = Origin(passed_over=unused)
        before, self._state_to_save = vars(model.config).get("quantization_config"), state
        try:
            yield
        finally:
            self._state_to_save = None
            vars(model.config).pop("quantization_config", None)  # Other models may share it.
            if before is not None:
                model.config.quantization_config = before


def _was_loaded_from(model: Any, folder: Path) -> bool:
    source = model.name_or_path
    is_same = bool(source) and Path(source).is_dir() and folder.is_dir() and folder.samefile(source)
    return is_same and bool(visible_files(folder, ".safetensors"))


def _unshare_config(model: Any) -> None:
    """A dense model that was built from the same config must not be described as packed."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if (config := vars(module).get("config")) is not None:
            module.config = copies.get(id(config), config)


def adopt(model: Any) -> None:
    """Tells transformers that a model in memory has been given packed layers."""
    if not isinstance(model, PackedModel) or not getattr(model, "is_quantized", False):
        _unshare_config(model)
        # These settings count only if the config is saved alone, beside a plain `state_dict`.
        model.hf_quantizer = MXQuantizer(MXConfig(settings.closed_to_all()), pre_quantized=False)
        model.hf_quantizer.preprocess_model(model)
    model.hf_quantizer.postprocess_model(model)
