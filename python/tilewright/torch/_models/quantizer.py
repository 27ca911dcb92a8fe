"""Our side of transformers' quantiser interface, through which models are loaded and saved."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright._checkpoint import map_tensors, settings
from tilewright._checkpoint.files import visible_files
from tilewright._checkpoint.settings import Settings
from tilewright._mx import Precision
from tilewright.torch._models.choice import is_transformers_model
from tilewright.torch._models.config import skeleton_like
from tilewright.torch._models.dense import Gate, expert_gate, weights_in
from tilewright.torch._models.foreign_settings import MODELOPT_FILE, OUR_METHOD
from tilewright.torch._models.model_class import PackedModel, packed_class
from tilewright.torch._models.names import Names, Tensors, saves_only_adapter, worth_saving
from tilewright.torch._models.origin import Origin, passed_over
from tilewright.torch._models.packed import PackedLayer, holds_packed_layers
from tilewright.torch._models.ranks import Share
from tilewright.torch._models.replacement import Slots, replacement, tied_replacement
from tilewright.torch._models.saving import checkpoint_of, require_saveable
from tilewright.torch._models.stored import StoredModel


@dataclass(frozen=True)
class Load:
    """The packed weights that `from_pretrained` wants in its model."""

    stored: StoredModel
    device: torch.device
    precision: Precision
    group: "distributed.ProcessGroup | None"

    def __deepcopy__(self, _: Any) -> "Load":
        return self  # transformers copies the config that carries it.


@dataclass
class Save:
    """What `save_pretrained` knows, and transformers does not tell the quantiser."""

    state: Tensors | None = None
    """The caller's `state_dict`."""
    staged: Path | None = None
    """The folder that transformers writes in, if this rank writes at all."""


@register_quantization_config(OUR_METHOD)
class MXConfig(QuantizationConfigMixin):
    """It selects our quantiser in memory, and is written as the settings of a standard layout."""

    def __init__(self, settings: Settings, load: Load | None = None) -> None:
        self.quant_method: Any = OUR_METHOD
        self.settings, self.load = settings, load

    @classmethod
    def from_dict(cls, *_: Any, **__: Any) -> "MXConfig":
        raise ValueError("load this checkpoint with tilewright.torch.from_pretrained")

    def to_dict(self) -> Settings:
        return copy.deepcopy(self.settings)


@register_quantizer(OUR_METHOD)
class MXQuantizer(HfQuantizer):
    """Each transformers model that holds packed layers has one, as its `hf_quantizer`."""

    quantization_config: MXConfig
    is_trainable = True
    """With adapters. Trainer refuses a model that has none."""
    is_compileable = True

    def __init__(self, quantization_config: MXConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.origin = Origin()
        self._save = Save()
        self._gates: dict[str, Gate | None] = {}
        self._tied_keys: dict[str, str] = {}

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """As plain attributes, the packed weights are neither loaded, allocated nor missed."""
        if (load := self.quantization_config.load) is None:
            return
        for name in (*load.stored.packed, *load.stored.ties):
            module = model.get_submodule(name)
            self._gates[name] = expert_gate(module)
            for leaf in weights_in(module):
                weight = getattr(module, leaf).detach()
                delattr(module, leaf)
                setattr(module, leaf, weight)
                if source := model.all_tied_weights_keys.pop(f"{name}.{leaf}", None):
                    self._tied_keys[f"{name}.{leaf}"] = source  # transformers ties only parameters.

    def _install(self, model: Any, load: Load) -> None:
        slots = Slots(model)

        def put(dense: nn.Module, layer: PackedLayer) -> None:
            slots.replace(dense, layer.to(load.device))
            for leaf in weights_in(dense):
                delattr(dense, leaf)  # PyTorch would multiply with a meta weight, and not raise.

        for name, weights in load.stored.packed.items():
            share = Share(next(iter(weights.values())).shape[0], load.group)
            own = [weight.run(share.start, share.stop) for weight in weights.values()]
            dense = model.get_submodule(name)
            put(dense, replacement(dense, self._gates[name], own, share, load.precision))
        for name, source in load.stored.ties.items():
            dense = model.get_submodule(name)
            if not isinstance(dense, PackedLayer):  # Else one module has both names.
                put(dense, tied_replacement(dense, model.get_submodule(source), load.precision))
        for target, source in self._tied_keys.items():
            modules = (key.rpartition(".")[0] for key in (target, source))
            first, second = (load.stored.ties.get(module, module) for module in modules)
            if first == second:
                model.all_tied_weights_keys[target] = source

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if load := self.quantization_config.load:
            self.origin, self.quantization_config.load = load.stored.origin, None
            self._install(model, load)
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
            return self._save.state, {}
        state = model.state_dict() if self._save.state is None else self._save.state
        names = Names(skeleton_like(model))
        checkpoint = checkpoint_of(model, worth_saving(model, state), names, self.origin)
        model.config.quantization_config = MXConfig(checkpoint.settings)
        if checkpoint.modelopt_file is not None and self._save.staged is not None:
            text = json.dumps(checkpoint.modelopt_file, indent=4)
            (self._save.staged / MODELOPT_FILE).write_text(text)
        return checkpoint.tensors, {}

    @contextmanager
    def saving(self, model: Any, folder: Path, state: Tensors | None) -> Iterator[Save]:
        """Tells the hook above what transformers does not: the caller's folder and `state_dict`."""
        if not saves_only_adapter(model):
            require_saveable(model)
        if not self.origin.places and _was_loaded_from(model, folder):
            # transformers loaded it, and the tensors that it passed over are about to be replaced.
            unused = passed_over(Names(skeleton_like(model)), map_tensors(folder, "c"))
            self.origin = Origin(passed_over=unused)
        before, self._save = vars(model.config).get("quantization_config"), Save(state)
        try:
            yield self._save
        finally:
            self._save = Save()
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
