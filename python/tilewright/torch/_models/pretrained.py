"""Loads a transformers model without ever expanding its packed weights.

transformers loads all else in its usual way, with a placeholder for each packed weight. Then the
modules that have placeholders are replaced.
"""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed

from tilewright._mx import Precision
from tilewright.torch._models.dense import (
    EXPERT_WEIGHTS,
    expert_biases,
    expert_settings,
    overflows_float16,
)
from tilewright.torch._models.experts import MXExperts
from tilewright.torch._models.linear import MXLinear
from tilewright.torch._models.packed import FLOATS, PackedLayer, checked_precision
from tilewright.torch._models.ranks import Share
from tilewright.torch._models.saving import prepare_saving

if TYPE_CHECKING:
    from tilewright.torch._models.stored import PackedWeight

# AutoConfig would take these, and the weights would come from the usual place all the same.
_HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "proxies", "subfolder", "token"}
_OTHER_LOADERS = {"code_revision", "gguf_file", "quantization_config", "trust_remote_code"}
_NAMES_SHOWN = 8


class _Placeholder(torch.Tensor):
    """One element, broadcast to a weight's shape. A conversion would allocate all of it."""

    def to(self, *_: Any, **__: Any) -> "_Placeholder":
        return self


def _require_settings(overrides: dict[str, Any]) -> None:
    for name in sorted(overrides.keys() & (_HUB_OPTIONS | _OTHER_LOADERS)):
        advice = "; pass the folder that snapshot_download returns" if name in _HUB_OPTIONS else ""
        raise TypeError(f"from_pretrained: has no option {name!r}{advice}")


def _folder(path: str | os.PathLike[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    folder = Path(path).expanduser()
    if folder.is_file():
        raise ValueError(f"{folder}: expected a folder of safetensors and config.json, got a file")
    if folder.is_dir():
        return folder
    if not isinstance(path, str) or path.startswith((".", "/", "~")) or path.count("/") > 1:
        raise FileNotFoundError(f"{folder}: no such folder")
    wanted = ["*config.json", "model*.safetensors*"]  # gpt-oss has two more copies in subfolders
    found = snapshot_download(path, revision=revision, allow_patterns=wanted, ignore_patterns="*/*")
    return Path(found)


def _require_a_fit(folder: Path, model: Any, report: dict[str, Any]) -> None:
    misshapen = [
        f"{name} ({list(given)}, not {list(wanted)})"
        for name, given, wanted in report["mismatched_keys"]
    ]
    found = {
        "missing": report["missing_keys"],
        "unexpected": report.get("unexpected_keys"),
        "of the wrong shape": misshapen,
    }
    faults = [
        f"{len(names)} {fault}: {', '.join(sorted(names)[:_NAMES_SHOWN])}"
        + (", ..." if len(names) > _NAMES_SHOWN else "")
        for fault, names in found.items()
        if names
    ]
    if faults:
        raise ValueError(
            f"{folder}: tensors do not fit {type(model).__name__}; {'; '.join(faults)}"
        )


def _layer(dense: Any, name: str, packed: "dict[str, PackedWeight]", group: Any) -> PackedLayer:
    """Made of this rank's share alone, so that the rest is never read."""
    settings = expert_settings(dense)
    whole = [packed[f"{name}.{leaf}"] for leaf in (EXPERT_WEIGHTS if settings else ["weight"])]
    share = Share(whole[0].shape[0], group)
    weights: Any = [weight.run(share.start, share.stop) for weight in whole]
    layer: PackedLayer
    if settings:
        layer = MXExperts(*weights, *map(share.of, expert_biases(dense)), **settings)
        layer.num_experts = share.total
    else:
        layer = MXLinear(weights[0], share.of(dense.bias))
        layer.out_features = share.total
    layer._share = share
    layer.stand_in_for(dense)
    return layer


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    precision: Precision = "exact",
    group: "distributed.ProcessGroup | None" = None,
    revision: str | None = None,
    **overrides: Any,
) -> Any:
    """Loads an MXFP4 checkpoint as a transformers model, in eval mode. Its weights stay packed.

    It reads gpt-oss, DeepSeek-V4 and compressed-tensors. On the CPU, weights are memory-mapped.

    Args:
        path: A folder, or the name of a model on the Hugging Face hub.
        dtype: Of activations and of all that is not packed. It defaults to the config's, or else
            bfloat16.
        device: Where the model goes.
        precision: As for `mx_matmul`.
        group: Ranks that each load a share of every packed layer, and all of the rest. They must
            all call the model with the same inputs, and all get the whole result.
        revision: The hub's branch, tag or commit.
        overrides: Settings of the model's config, such as `attn_implementation`.

    Raises:
        FileNotFoundError: The folder, its config or a shard is missing.
        ValueError: A file is damaged, a tensor is missing, unexpected or misshapen, or the model
            is not one that MXLinear and MXExperts can run.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("from_pretrained needs: pip install 'tilewright[models]'")
    from tilewright.torch._models.config import read_config, read_generation_config, skeleton_of
    from tilewright.torch._models.stored import StoredModel

    checked_precision("from_pretrained", precision)
    _require_settings(overrides)
    folder = _folder(path, revision)
    config, tile = read_config(folder / "config.json", overrides)
    generation = read_generation_config(folder / "generation_config.json")
    asked = (config.dtype or torch.bfloat16) if dtype in (None, "auto") else dtype
    floats: Any = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if floats not in FLOATS:
        raise TypeError(f"from_pretrained: dtype must be float32, float16 or bfloat16, got {asked}")

    skeleton = skeleton_of(folder / "config.json", config)
    stored = StoredModel(folder, skeleton, tile)
    if not stored.packed:
        raise ValueError(
            f"{folder}: holds no MXFP4 weights; make them with `tilewright quantize` or quantize_"
        )
    for name in stored.packed if floats == torch.float16 else ():
        if overflows_float16(skeleton, name):
            raise ValueError(
                f"{folder}: the results of {name!r} can overflow float16; "
                "pass dtype=torch.bfloat16 or torch.float32"
            )
    _require_a_fit(folder, skeleton, stored.shortfall())
    nothing = torch.zeros((), dtype=floats).as_subclass(_Placeholder)
    placeholders = {name: nothing.expand_as(skeleton.get_parameter(name)) for name in stored.packed}
    model, report = type(skeleton).from_pretrained(
        None,
        config=config,
        state_dict=stored.dense(floats) | placeholders,
        dtype=floats,
        generation_config=generation,
        use_kernels=False,
        ignore_mismatched_sizes=True,  # they are reported below
        output_loading_info=True,
    )
    _require_a_fit(folder, model, report)

    for name in dict.fromkeys(weight.rpartition(".")[0] for weight in stored.packed):
        layer = _layer(model.get_submodule(name), name, stored.packed, group)
        layer.precision = precision
        model.set_submodule(name, layer.to(device))
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    prepare_saving(model)
    return model.to(device).eval()
