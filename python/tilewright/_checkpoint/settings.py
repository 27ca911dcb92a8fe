"""The `quantization_config` that tells other libraries which of a checkpoint's weights are packed.

It must be exact. transformers gives random values to a layer that it expects packed and finds
dense, or the reverse, and only logs that.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeAlias

from tilewright._checkpoint.layouts import title
from tilewright._checkpoint.rule import HEAD, IN_A_BLOCK
from tilewright._formats import FORMATS, Format

Settings: TypeAlias = dict[str, Any]

METHOD = "compressed-tensors"
EARLIER = "source_quantization_config"
"""The key under which we keep settings that no longer describe the checkpoint."""

# The groups come in this order. transformers reads all experts with the first that names any, and
# it reads only MXFP4 experts rightly.
_FORMAT_NAMES: dict[Format, str] = {
    "e2m1": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "e4m3": "mxfp8-quantized",
}
_MIXED = "mixed-precision"

# An unknown quant_method would be skipped. A value that compressed-tensors cannot validate stops
# the load instead, with an error that quotes it.
_STOP = "load with tilewright.torch.from_pretrained"
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.[0-9]+\.")


def experts_of(key: str) -> str | None:
    """The module of all the experts, if this key is one expert's."""
    return found[1] if (found := _ONE_EXPERT.match(key)) else None


def _matches(pattern: str, name: str) -> bool:
    """As compressed-tensors and vLLM match a module's name."""
    return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else pattern == name


def _patterns_for(name: str) -> Iterator[str]:
    """From the widest to the narrowest.

    Each loader, and each head that a user may choose, puts its own prefix before the list of
    layers, or before a module outside them. So we name no more of the prefix than we must.
    """
    parts = [re.escape(part) for part in name.split(".")]
    numbers = (place for place, part in enumerate(parts) if part.isdigit())
    layers = next(numbers, len(parts)) - 1
    for start in range(max(layers, 0), -1, -1):
        in_any_layer = ["[0-9]+" if part.isdigit() else part for part in parts[start:]]
        for ending in (in_any_layer, parts[start:]):
            yield r"re:(.*\.)?" + r"\.".join(ending) + r"(\.|$)"
    yield name


def _first_safe(patterns: Iterable[str], others: Collection[str]) -> list[str]:
    """The first pattern that matches none of the `others`, if there is one."""
    safe = (p for p in patterns if not any(_matches(p, name) for name in others))
    return list(islice(safe, 1))


def _covering(patterns: Iterable[str], names: Iterable[str], others: Collection[str]) -> list[str]:
    """Adds to the patterns until they match all the `names`, and never one of the `others`."""
    found = list(patterns)
    for name in names:
        if not any(_matches(pattern, name) for pattern in found):
            found += _first_safe(_patterns_for(name), others)
    return found


def ignoring(settings: Settings, dense: Iterable[str], quantized: Collection[str]) -> Settings:
    """Adds to `ignore` until it covers the `dense` modules, and never one of the `quantized`."""
    ignore = list(settings.get("ignore") or ())
    if not ignore:  # A tied head is not stored, and a head for another task is made on loading.
        ignore += _first_safe(["lm_head"], quantized)
        ignore += _first_safe([f"re:(?!{IN_A_BLOCK})", f"re:{HEAD}"], quantized)
    return settings | {"ignore": _covering(ignore, dense, quantized)}


def modules_of(keys: Iterable[str], *, one_expert: bool) -> list[str]:
    """The modules of these weights. A layer's experts count as one, or as their first one."""
    names: dict[str, None] = {}
    for key in keys:
        if experts := experts_of(key):
            names[f"{experts}.0.{key.split('.')[-2]}" if one_expert else experts] = None
        elif key.endswith(".weight") or key.rpartition(".")[0].endswith("experts"):
            names[key.rpartition(".")[0]] = None
    return list(names)


def formats_of_modules(formats: Mapping[str, Format]) -> dict[str, Format]:
    """From the format of each weight's key. A layer's experts count as one, so they must agree."""
    modules: dict[str, Format] = {}
    for key, format in formats.items():
        module = experts_of(key) or key.rpartition(".")[0]
        if (first := modules.setdefault(module, format)) != format:
            raise ValueError(
                f"the experts of {module!r} must have one format, since loaders fuse them; "
                f"got {title(first)} and {title(format)}"
            )
    return modules


def _group(format: Format, targets: list[str]) -> Settings:
    """compressed-tensors' scheme MXFP4A16, NVFP4A16 or MXFP8A16."""
    description = FORMATS[format]
    weights = {
        "num_bits": description.bits,
        "type": "float",
        "strategy": "tensor_group" if description.has_tensor_scale else "group",
        "group_size": description.block,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.uint8" if description.scale_type == "e8m0" else "torch.float8_e4m3fn",
    }
    return {"targets": targets, "format": _FORMAT_NAMES[format], "weights": weights}


def _targets(formats: Mapping[str, Format], format: Format) -> list[str]:
    own = [name for name in formats if formats[name] == format]
    return _covering([], own, [name for name in formats if formats[name] != format])


def compressed_tensors(
    formats: Mapping[str, Format] | None = None, *, has_embedding: bool = False
) -> Settings:
    """The schemes for packed modules of these formats, by default MXFP4. Nothing is ignored yet.

    `formats` must have each module under every name that a loader gives it. Linear layers of one
    format are targeted by their class. Otherwise every group names its modules, because vLLM would
    match a fused layer with the class before it looked at the names of the layer's parts.
    """
    formats = formats or {}
    if unknown := set(formats.values()) - _FORMAT_NAMES.keys():
        raise ValueError(f"compressed-tensors has no layout for {min(unknown)} weights")
    used = [format for format in _FORMAT_NAMES if format in formats.values()] or ["e2m1"]
    by_name = len(used) > 1 or has_embedding
    groups = [_group(each, _targets(formats, each) if by_name else ["Linear"]) for each in used]
    return {
        "quant_method": METHOD,
        "format": _MIXED if len(groups) > 1 else groups[0]["format"],
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
    }


def is_ours(settings: object) -> bool:
    """Whether this could be the `quantization_config` of a checkpoint that we wrote."""
    return isinstance(settings, dict) and (
        settings.get("format") in (*_FORMAT_NAMES.values(), _MIXED)
        or settings.get("quant_method") == gpt_oss(())["quant_method"]
    )


def gpt_oss(dense_experts: Iterable[str]) -> Settings:
    """For the layout of its release, in which only experts are packed."""
    others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": [*others, "lm_head", *dense_experts]}


def closed_to_transformers(settings: Settings) -> Settings:
    """For a standard layout that transformers would misread. vLLM does not read the status."""
    return settings | {"quantization_status": _STOP}


def closed_to_all() -> Settings:
    """For a layout that only we read."""
    settings = compressed_tensors()
    settings["config_groups"]["group_0"]["weights"]["strategy"] = _STOP
    return closed_to_transformers(settings)


def is_closed(settings: Settings) -> bool:
    return settings.get("quantization_status") == _STOP
