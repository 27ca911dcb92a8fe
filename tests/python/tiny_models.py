"""A tiny model with random weights, and inputs that it runs on, for each type in transformers.

The type's default config is shrunk by the names of its settings. Widths stay multiples of 32, so
that layers get packed, and every kind of layer that the full model has is kept.
"""

import copy
import dataclasses
import importlib
import inspect
import itertools
import math
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

WIDTH, INNER, HEADS, HEAD, LAYERS, EXPERTS, VOCABULARY = 64, 96, 2, 32, 2, 4, 160
_FIRST_WORD = 64  # Special tokens lie below it, and the inputs' tokens from it on.
_TOKENS = 16
_MOST_PARAMETERS = 12_000_000

_DEPTH = r"(.*_)?(n|num)_(\w+_)?(layers?|blocks)|(\w+_)?depth|(\w*coder_)?layers"
_NOT_A_SIZE = (
    r".*(image|img|patch|window|kernel|chunk|block|crop|pool|frame|vocab|codebook|context|spec)_?"
    r"sizes?|.*(feat|feature)_sizes|(max|min)_depth|num_feat_extract_layers|num_position_.*"
)

# The first pattern that matches a setting's name gives the most that it may be.
_LIMITS = {
    r"(?!unpadded).*vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
    _NOT_A_SIZE: math.inf,
    r"(moe_)?(num_experts_per_tok(en)?|top_?k(_experts)?|k|num_selected_experts)": 2,
    r"(moe_)?(n|num)_(routed_|local_)?experts|zero_expert_num": EXPERTS,
    r"(n|num)_(expert_)?groups?|topk_groups?|mamba_n_groups|num_shared_experts": 1,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|n_dense_first_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"(\w+_)?(heads?|heads_per_stage)(?<!_head)|n_head|num_head": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r".*(head_dim|dim_head|d_head|head_size|headdim)|d_kv|kv_channels": HEAD,
    r".*(state_size|d_state)": 16,
    _DEPTH: LAYERS,
    r"depths|.*blocks_per_stage|stage_num_blocks|stage_numb_of_layers|num_block_repeats": 1,
    r".*(intermediate|ffn|feed_?forward|mlp|expert|linear_units).*(size|dim|units)(_mlp)?": INNER,
    r"d_ff|dff|dim_ff|d_inner|n_inner|dim_feedforward|.*linear_units": INNER,
    r".*(sizes?|dims?|dimension|channels?|width|units|rank|features)(_per_\w+|_global|_list)?": WIDTH,
    r"d_model|n_embd|d_embed|d_latents|hc_lowrank": WIDTH,
    r"num_queries|num_denoising|two_stage_num_proposals|num_latents|num_parallel_samples": 8,
    r"max_position_embeddings|n_positions": 512,
}

# Settings that the rules get wrong, by the model type of the config or sub-config.
_EXCEPTIONS = {}

# The classes that users load, the likeliest first.
_TASKS = """IMAGE_TEXT_TO_TEXT MULTIMODAL_LM SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM
CAUSAL_LM IMAGE_CLASSIFICATION UNIVERSAL_SEGMENTATION OBJECT_DETECTION SEMANTIC_SEGMENTATION
DEPTH_ESTIMATION VIDEO_CLASSIFICATION CTC AUDIO_CLASSIFICATION SEQUENCE_CLASSIFICATION"""

# The losses of these types' heads need SciPy.
_CLASSES = {"mask2former": "Mask2FormerModel", "maskformer": "MaskFormerModel"}


class NoTinyModel(Exception):
    """Its arguments are the kind of reason, and the details."""


def model_types():
    return sorted(CONFIG_MAPPING.keys())


def _are_integers(value):
    return isinstance(value, list | tuple) and value and all(type(x) is int for x in value)


def _limited(name, value):
    limit = next((most for names, most in _LIMITS.items() if re.fullmatch(names, name)), math.inf)
    if _are_integers(value):
        return type(value)(min(x, limit) for x in value)
    return min(value, limit) if type(value) is int else value


def _one_layer_of_each_kind(config):
    """The settings that list something for each layer, cut down, and the new number of layers."""
    depth = getattr(config, "num_hidden_layers", None)
    lists = {
        name: value
        for name, value in vars(config).items()
        if isinstance(value, list | tuple) and len(value) == depth
        if depth > 5 or name.endswith(("_types", "_type"))
    }
    kinds = [column for column in lists.values() if len(set(map(str, column))) <= 4]
    if not kinds:
        return {}
    rows = list(zip(*kinds, strict=True))
    chosen = sorted({0, min(1, depth - 1), *map(rows.index, rows)})
    counter = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    cut = {name: [column[i] for i in chosen] for name, column in lists.items()}
    return cut | {counter: len(chosen)}


def _layer_numbers(name, value, depth):
    """A setting that names layers by number must name some that are left."""
    names_layers = re.search(r"layers?(_ids?|_indices)?$|_(indexes|indices|idxs)$", name)
    if names_layers and _are_integers(value) and not re.fullmatch(_DEPTH, name):
        return [i for i in value if i < depth] or [depth - 1]
    return value


def _special_token(name, value, tokens):
    """Equal ids stay equal and others stay apart, in all sub-configs."""
    if not re.search(r"_id$|_token_(index|ids)$", name) or "layer" in name:
        return value
    if _are_integers(value):
        return [_special_token(name, x, tokens) for x in value]
    if type(value) is int and value > 3:
        return tokens.setdefault(value, 4 + len(tokens))
    return value


def _fit_rotary_sections(config):
    """Multimodal rotary embeddings share a head's frequencies among time, height and width."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "mrope_section" in {*rope, *(getattr(config, "ignore_keys_at_rope_validation", ()) or ())}:
        pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]


def _shrunk(config, tokens):
    cut = _one_layer_of_each_kind(config)
    depth = cut.get("num_hidden_layers", LAYERS)
    settings = {}
    for field in dataclasses.fields(config):
        name, value = field.name, copy.deepcopy(vars(config).get(field.name, field.default))
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(value, tokens).to_dict()
        elif name in cut:
            settings[name] = cut[name]
        elif value is not dataclasses.MISSING and field.init and name in vars(config):
            small = _special_token(name, _limited(name, value), tokens)
            is_derived = field.default is None and type(value) is int and "_id" not in name
            settings[name] = None if is_derived else _layer_numbers(name, small, depth)
    if indices := getattr(config, "_out_indices", None):  # These are a backbone's outputs.
        settings = {name: value for name, value in settings.items() if name[:5] != "_out_"}
        has_stages = len(config.stage_names) - 1 != getattr(config, "num_hidden_layers", None)
        if has_stages or hasattr(config, "depths"):
            settings["out_indices"] = indices
        else:
            settings["num_hidden_layers"] = max(LAYERS, len(indices))
            settings["out_indices"] = list(range(1, len(indices) + 1))
    if "depths" in settings and type(settings.get("embed_dim")) is int:
        settings["embed_dim"] = 32  # It doubles at each stage.
    small = type(config)(**settings | copy.deepcopy(_EXCEPTIONS.get(config.model_type, {})))
    _fit_rotary_sections(small)
    return small


def _model_class(model_type):
    config_class = CONFIG_MAPPING[model_type]
    if model_type in _CLASSES:
        return getattr(transformers, _CLASSES[model_type])
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS.split()]
    for table in [*tables, "MODEL_MAPPING_NAMES"]:
        if names := getattr(modeling_auto, table, {}).get(model_type):
            found = getattr(transformers, names if isinstance(names, str) else names[0], None)
            if found and found.config_class is config_class:
                return found
    package = importlib.import_module(config_class.__module__.rpartition(".")[0])
    for name in sorted(dir(package), key=lambda name: ("For" not in name, name)):
        if name[0].isupper() and not re.search("PreTrained|Processor|Tokenizer|Extractor", name):
            found = getattr(package, name)
            is_model = inspect.isclass(found) and issubclass(found, PreTrainedModel)
            if is_model and found.config_class is config_class:
                return found
    raise NoTinyModel("only a part of another model", "no public class takes its config")


def _setting(config, *names, default=None):
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value), default)


def _pair(size):
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else tuple(size[-2:])


def _images(config):
    """Each way in which models take an image or a video."""
    vision = _setting(config, "vision_config", "backbone_config", default=config)
    size = _pair(_setting(config, "image_size") or _setting(vision, "image_size", default=64))
    colours = _setting(vision, "num_channels", "in_channels", default=3)
    colours = colours if isinstance(colours, int) else 3
    patch = math.prod(_pair(_setting(vision, "patch_size", default=16)))
    frames = _setting(vision, "num_frames", "frames_per_clip", default=2)
    grid, sizes = torch.tensor([[1, 4, 4]]), torch.tensor([size])
    flat = torch.randn(16, colours * patch * _setting(vision, "temporal_patch_size", default=1))
    image = torch.randn(1, colours, *size)
    yield {"pixel_values": image}
    yield {"pixel_values": image, "image_sizes": sizes}
    yield {"pixel_values": flat, "image_grid_thw": grid}
    yield {"hidden_states": flat, "grid_thw": grid}
    yield {"pixel_values": flat, "grid_thw": grid}
    yield {"pixel_values": image[None]}
    if math.prod(size) * frames < 2**20:
        video = torch.randn(1, frames, colours, *size)
        yield {"pixel_values": video}
        yield {"pixel_values_videos": video}


def _sounds(config):
    """Each way in which models take a waveform or a spectrogram."""
    audio = _setting(config, "audio_config", "encoder_config", default=config)
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim")
    bins = _setting(audio, *names, "feature_size", default=80)
    frames = 2 * _setting(audio, "max_source_positions", default=32)
    yield {"input_values": torch.randn(1, 4000)}
    yield {"input_values": torch.randn(1, 1, 4000)}
    yield {"input_features": torch.randn(1, 64, bins)}
    yield {"input_features": torch.randn(1, bins, frames)}
    yield {"input_values": torch.randn(1, _setting(audio, "max_length", default=64), bins)}


def _with_placeholders(model, words, image):
    """A prompt has one placeholder token for each vector that the vision tower makes."""
    token = _setting(model.config, "image_token_id", "image_token_index")
    features = model.get_image_features(**image)
    features = getattr(features, "pooler_output", features)
    count = sum(part.numel() for part in features) // WIDTH
    ids = torch.cat([words[:, :2], torch.full((1, count), token), words[:, 2:]], 1)
    inputs = {"input_ids": ids, **image}
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (ids == token).int()
    return inputs


def _candidate_inputs(model):
    """Those that reach the most of the model come first."""
    config, accepted = model.config, inspect.signature(model.forward).parameters.keys()
    vocabulary = _setting(config.get_text_config(), "vocab_size", default=VOCABULARY)
    words = torch.randint(min(_FIRST_WORD, vocabulary // 2), vocabulary, (1, _TOKENS))
    text = {"input_ids": words} if "input_ids" in accepted else {}
    answer = {"decoder_input_ids": words[:, :8]} if "decoder_input_ids" in accepted else {}
    media = itertools.chain(
        _images(config) if any(re.match("pixel|grid", name) for name in accepted) else (),
        _sounds(config) if {"input_values", "input_features"} & accepted else (),
    )
    for medium in (medium for medium in media if medium.keys() <= accepted):
        if text and _setting(config, "image_token_id", "image_token_index"):
            try:
                yield _with_placeholders(model, words, medium) | answer
            except Exception:  # The tower takes its image in another way.
                continue
        else:
            yield text | answer | medium
            if text:
                yield answer | medium
    if text:
        yield text | answer
    if not text and "inputs_embeds" in accepted:
        yield {"inputs_embeds": torch.randn(1, _TOKENS, WIDTH)}


def _float_tensors(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() and value.numel() else []
    parts = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, dict | list | tuple)
    return [tensor for part in parts for tensor in _float_tensors(part)] if is_nested else []


@torch.no_grad()
def outputs(model, inputs):
    """All of the model's floating-point results, the main one first."""
    torch.manual_seed(0)  # Some models mask or sample even in eval mode.
    return _float_tensors(model(**copy.deepcopy(inputs)))


@torch.no_grad()
def _working_inputs(model):
    failure = "its arguments are of no known kind"
    for inputs in _candidate_inputs(model):
        try:
            results = outputs(model, inputs)
        except Exception as error:  # The next candidate may fit.
            failure = f"{type(error).__name__}: {error}"
            continue
        if results and not any(result.isnan().any() for result in results):
            return inputs
        failure = "its results are NaN, or not floats"
    raise NoTinyModel("does not run", failure)


@torch.no_grad()
def _perturb(model):
    """Fresh norms and biases are constants, which would look the same had they not been loaded."""
    unsaved = model._keys_to_ignore_on_save or ()
    tensors = model.state_dict(keep_vars=True)
    for tensor in {id(t): t for name, t in tensors.items() if name not in unsaved}.values():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if isinstance(tensor, torch.nn.Parameter):
            spread = min(0.05, tensor[0].numel() ** -0.5) if tensor.ndim > 3 else 0.05
            tensor.nan_to_num_().add_(torch.randn_like(tensor), alpha=spread)
        else:
            tensor.add_(torch.rand_like(tensor), alpha=0.05)  # A variance must stay positive.


def tiny_model(model_type):
    """Returns a float32 model in eval mode, and keyword arguments to call it with."""
    torch.manual_seed(0)
    try:
        model_class = _model_class(model_type)
        config = _shrunk(CONFIG_MAPPING[model_type](), {})
        with torch.device("meta"):
            count = model_class(copy.deepcopy(config)).num_parameters()
        if count > _MOST_PARAMETERS:
            raise NoTinyModel("stays too large", f"{count} parameters")
        model = model_class(config).float().eval()
    except NoTinyModel:
        raise
    except ImportError as error:
        raise NoTinyModel("needs another package", str(error)) from error
    except Exception as error:
        raise NoTinyModel("does not build", f"{type(error).__name__}: {error}") from error
    _perturb(model)
    return model, _working_inputs(model)
