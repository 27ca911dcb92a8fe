"""A model's config.json and generation_config.json, as transformers understands them."""

import copy
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from tilewright._checkpoint.files import escaped, read_json
from tilewright._checkpoint.settings import Settings
from tilewright.torch._models.foreign_settings import require_runnable, with_modelopt_file

MAX_LAYERS = 1024

_TOKENIZER_FILES = ("tokenizer*.json", "*.model", "vocab.json", "vocab.txt")
_LAYER_COUNT = re.compile(r"(n|num)_\w*layers?|(en|de)coder_layers")


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    """transformers computes with the settings unchecked, so a bad one can raise anything."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {escaped(error)}"
        raise ValueError(f"{file}: transformers cannot use its settings: {reason}") from error


def _parsed(kind: Any, file: Path, content: dict[str, Any], **options: Any) -> Any:
    """From a copy, since transformers reads no file that has a byte order mark."""
    with TemporaryDirectory() as folder, _blaming(file):
        Path(folder, file.name).write_text(json.dumps(content))
        return kind.from_pretrained(folder, **options)


def _require_few_layers(file: Path, content: dict[str, Any]) -> None:
    """Each takes time and memory before any tensor is looked at."""
    parts = [content]
    while parts:
        for key, value in parts.pop().items():
            if isinstance(value, dict):
                parts.append(value)
            elif isinstance(value, int) and value > MAX_LAYERS and _LAYER_COUNT.fullmatch(key):
                raise ValueError(f"{file}: {key} must be at most {MAX_LAYERS}, got {value}")


def read_config(file: Path, overrides: dict[str, Any]) -> tuple[Any, Settings]:
    """The `quantization_config` is returned apart, so that transformers does not act on it."""
    content = read_json(file)
    kind = content.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        version = transformers.__version__
        raise ValueError(f"{file}: model_type must be one of transformers {version}, got {kind!r}")
    _require_few_layers(file, content)
    config, unused = _parsed(
        transformers.AutoConfig, file, content, return_unused_kwargs=True, **overrides
    )
    if unknown := sorted(unused.keys() & overrides.keys()):
        raise TypeError(f"from_pretrained: {type(config).__name__} has no setting {unknown[0]!r}")
    quantization: Any = {}
    for part in (config.get_text_config(), config):
        if getattr(part.dtype, "itemsize", None) == 1:
            part.dtype = None  # transformers wrote the dtype of the first weight, which was FP8.
        quantization = vars(part).pop("quantization_config", None) or quantization
    quantization = with_modelopt_file(file.parent, quantization)
    require_runnable(file, quantization)
    return config, quantization


def read_generation_config(file: Path, model: Any) -> Any:
    kind = getattr(model, "generation_config_class", transformers.GenerationConfig)
    return _parsed(kind, file, read_json(file)) if file.exists() else None


def skeleton_of(file: Path, config: Any) -> Any:
    """The model that `config` describes, with no memory behind its tensors."""
    with _blaming(file):
        names = [name for name in config.architectures or () if hasattr(transformers, name)]
    if names:
        model_class = getattr(transformers, names[0])
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    elif type(config) in transformers.MODEL_MAPPING:
        model_class = transformers.MODEL_MAPPING[type(config)]
    else:
        raise ValueError(f"{file}: names no architecture of transformers")
    with _blaming(file), torch.device("meta"):
        return model_class(copy.deepcopy(config))


def _needs_only_a_config(kind: type) -> bool:
    _, *others = inspect.signature(kind).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return all(other.default is not other.empty or other.kind in variadic for other in others)


def skeleton_like(model: Any) -> Any:
    """The dense model that a loader will build from this one's config."""
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype  # A save leaves a string there, which some models cannot take.
    with torch.device("meta"):
        return next(filter(_needs_only_a_config, _model_classes(model)))(config)


def _model_classes(model: Any) -> list[Any]:
    return [kind for kind in type(model).__mro__ if issubclass(kind, transformers.PreTrainedModel)]


def tokenizer_in(folder: Path, config: Any) -> Any:
    """None if the folder has none. transformers would make up one that knows no word."""
    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        return None
    return transformers.AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False
    )
