"""The `quantization_config` that tells other libraries which of a checkpoint's weights are packed.

It must be exact. transformers gives random values to a layer that it expects packed and finds
dense, or the reverse, and only logs that.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeAlias

from tilewright._checkpoint.layouts import BLOCK
from tilewright._checkpoint.rule import HEAD, IN_A_BLOCK

Settings: TypeAlias = dict[str, Any]

METHOD = "compressed-tensors"
FORMAT = "mxfp4-pack-quantized"
EARLIER = "source_quantization_config"
"""The key under which we keep settings that no longer describe the checkpoint."""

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
    layers. So we name no more of the prefix than we must.
    """
    parts = [re.escape(part) for part in name.split(".")]
    layers = next((place - 1 for place, part in enumerate(parts) if part.isdigit()), 0)
    for start in range(max(layers, 0), -1, -1):
        in_any_layer = ["[0-9]+" if part.isdigit() else part for part in parts[start:]]
        for ending in (in_any_layer, parts[start:]):
            yield r"re:(.*\.)?" + r"\.".join(ending) + r"(\.|$)"
    yield name


def ignoring(settings: Settings, dense: Iterable[str], quantized: Collection[str]) -> Settings:
    """Adds to `ignore` until it covers the `dense` modules, and never one of the `quantized`."""
    ignore = list(settings.get("ignore") or ())

    def add_first_safe(patterns: Iterable[str]) -> None:
        for pattern in patterns:
            if not any(_matches(pattern, name) for name in quantized):
                ignore.append(pattern)
                return

    if not ignore:  # A tied head is not stored, and a head for another task is made on loading.
        add_first_safe(["lm_head"])
        add_first_safe([f"re:(?!{IN_A_BLOCK})", f"re:{HEAD}"])
    for name in dense:
        if not any(_matches(pattern, name) for pattern in ignore):
            add_first_safe(_patterns_for(name))
    return settings | {"ignore": ignore}


def modules_of(keys: Iterable[str], *, one_expert: bool) -> list[str]:
    """The modules of these weights. A layer's experts count as one, or as their first one."""
    names: dict[str, None] = {}
    for key in keys:
        if experts := experts_of(key):
            names[f"{experts}.0.{key.split('.')[-2]}" if one_expert else experts] = None
        elif key.endswith(".weight") or key.rpartition(".")[0].endswith("experts"):
            names[key.rpartition(".")[0]] = None
    return list(names)


def compressed_tensors() -> Settings:
    """Its MXFP4A16 scheme, for every linear layer until some are ignored."""
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "group",
        "group_size": BLOCK,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.uint8",
    }
    return {
        "quant_method": METHOD,
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": FORMAT, "weights": weights}},
    }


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
