"""Loads a quantised checkpoint as a transformers model, without expanding its packed weights."""

import importlib.util
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed

from tilewright._adapter import dtype_name
from tilewright._checkpoint.companions import local_path
from tilewright._mx import Precision
from tilewright.torch._models.dense import overflows_float16
from tilewright.torch._models.foreign_settings import activation_settings
from tilewright.torch._models.packed import FLOATS, checked_precision

if TYPE_CHECKING:
    from tilewright.torch._models.stored import StoredModel

Device = torch.device | str | int

# AutoConfig would take these, and the weights would come from the usual place all the same.
_HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "proxies", "subfolder", "token"}
_OTHER_LOADERS = {"code_revision", "gguf_file", "quantization_config", "trust_remote_code"}
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_NAMES_SHOWN = 8


def _require_settings(overrides: dict[str, Any]) -> None:
    for name in sorted(overrides.keys() & (_HUB_OPTIONS | _OTHER_LOADERS)):
        advice = "; pass the folder that snapshot_download returns" if name in _HUB_OPTIONS else ""
        raise TypeError(f"from_pretrained: has no option {name!r}{advice}")


def _folder(path: str | os.PathLike[str], revision: str | None) -> Path:
    folder = local_path(path, revision)
    if folder.is_file():
        raise ValueError(f"{folder}: expected a folder of safetensors and config.json, got a file")
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such folder")
    return folder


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


def _one_device(
    device: Device | None, device_map: Device | dict[str, Device] | None
) -> torch.device:
    if device is not None and device_map is not None:
        raise TypeError("from_pretrained: pass device or device_map, not both")
    if device_map in _AUTOMATIC_MAPS:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not isinstance(device_map, dict):
        return torch.device(next(d for d in (device, device_map, "cpu") if d is not None))
    if "disk" in device_map.values() or len(set(map(torch.device, device_map.values()))) != 1:
        raise ValueError(
            "from_pretrained: device_map must name one device, since packed layers are not "
            "offloaded; to spread a model over several, pass a group of ranks"
        )
    return torch.device(next(iter(device_map.values())))


def _float_type(asked: torch.dtype | str) -> torch.dtype:
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        raise TypeError(f"from_pretrained: dtype must be float32, float16 or bfloat16, got {asked}")
    return dtype


def _require_runnable(folder: Path, skeleton: Any, stored: "StoredModel") -> None:
    if not (stored.packed or stored.expanded_modules):
        raise ValueError(
            f"{folder}: holds no MXFP4, NVFP4 or MXFP8 weights; make them with `tilewright "
            "quantize` or quantize_"
        )
    for name in stored.packed if stored.origin.dtype == torch.float16 else ():
        if overflows_float16(skeleton, name):
            raise ValueError(
                f"{folder}: the results of {name!r} can overflow float16; "
                "pass dtype=torch.bfloat16 or torch.float32"
            )
    _require_a_fit(folder, skeleton, stored.shortfall())


def _tell_what_differs(folder: Path, stored: "StoredModel") -> None:
    dtype = dtype_name(stored.origin.dtype)
    if asked := activation_settings(stored.origin.settings):
        warnings.warn(
            f"{folder}: asks for quantised activations ({', '.join(asked)}), but they stay in "
            f"{dtype}, so results differ from those of a library that rounds them",
            stacklevel=4,
        )
    if expanded := stored.expanded_modules:
        others = f" and {len(expanded) - 1} more" if len(expanded) > 1 else ""
        warnings.warn(
            f"{folder}: no packed layer can replace {expanded[0]!r}{others}, so those weights "
            f"are expanded to {dtype}, which takes more memory and gives the same results",
            stacklevel=4,
        )


def without_adapter(
    folder: Path,
    asked: Any,
    place: torch.device,
    precision: Precision = "exact",
    group: "distributed.ProcessGroup | None" = None,
    /,
    **overrides: Any,
) -> Any:
    """The model in `folder`, whatever adapter lies beside it. `asked` is the caller's dtype."""
    from tilewright.torch._models.config import read_config, read_generation_config, skeleton_of
    from tilewright.torch._models.names import Names
    from tilewright.torch._models.quantizer import Load, MXConfig
    from tilewright.torch._models.stored import StoredModel

    config, settings = read_config(folder / "config.json", overrides)
    is_default = asked in (None, "auto")
    floats = _float_type((config.dtype or torch.bfloat16) if is_default else asked)

    skeleton = skeleton_of(folder / "config.json", config)
    generation = read_generation_config(folder / "generation_config.json", skeleton)
    stored = StoredModel(folder, Names(skeleton), settings, floats)
    _require_runnable(folder, skeleton, stored)
    if is_default:
        stored.remember_unrounded()
    model, report = type(skeleton).from_pretrained(
        None,
        config=config,
        quantization_config=MXConfig(settings, Load(stored, place, precision, group)),
        state_dict=stored.dense(),
        dtype=floats,
        generation_config=generation,
        use_kernels=False,
        ignore_mismatched_sizes=True,  # They are reported below.
        output_loading_info=True,
    )
    _require_a_fit(folder, model, report)
    _tell_what_differs(folder, stored)
    return model.to(place).eval()


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: Device | None = None,
    device_map: Device | dict[str, Device] | None = None,
    precision: Precision = "exact",
    group: "distributed.ProcessGroup | None" = None,
    revision: str | None = None,
    **overrides: Any,
) -> Any:
    """Loads a quantised checkpoint as a transformers model, in eval mode. Its weights stay packed.

    It reads MXFP4, NVFP4 and MXFP8, in any mix, in the layouts of gpt-oss, DeepSeek-V4,
    compressed-tensors, ModelOpt, Quark and MiMo. On the CPU, weights are memory-mapped.

    Args:
        path: A folder, or the name of a model on the Hugging Face hub.
        dtype: Of activations and of all that is not packed. It defaults to the config's, or else
            bfloat16.
        device: Where the model goes. The default is the CPU.
        device_map: The same, as transformers spells it. "auto" is the GPU, if there is one.
        precision: As for `mx_matmul`.
        group: Ranks that each load a share of every packed layer, and all of the rest. They must
            all call the model with the same inputs, and all get the whole result.
        revision: The hub's branch, tag or commit.
        overrides: Settings of the model's config, such as `attn_implementation`.

    Raises:
        FileNotFoundError: The folder, its config or a shard is missing.
        ValueError: A file is damaged, a tensor is missing, unexpected or misshapen, or the
            checkpoint is quantised in a way that we cannot run.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("from_pretrained needs: pip install 'tilewright[models]'")
    checked_precision("from_pretrained", precision)
    _require_settings(overrides)
    place = _one_device(device, device_map)
    overrides.pop("low_cpu_mem_usage", None)  # Model cards pass it, and it always holds.
    asked: Any = overrides.pop("torch_dtype", None) if dtype is None else dtype
    folder = _folder(path, revision)
    model = without_adapter(folder, asked, place, precision, group, **overrides)
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    if (folder / "adapter_config.json").exists():  # transformers applies it too.
        model.load_adapter(os.fspath(folder))
    return model.eval()
