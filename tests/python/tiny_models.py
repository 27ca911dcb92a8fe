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
import traceback
from pathlib import Path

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
    r".*(image|img|patch|window|kernel|chunk|block|crop|pool|frame|vocab|context|spec)_?"
    r"sizes?|.*(feat|feature)_sizes|(max|min)_depth|num_feat_extract_layers|num_position_.*"
)

# The first pattern that matches a setting's name gives the most that it may be.
_LIMITS = {
    r".*vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
    r"codebook_size|num_embeddings|hidden_size_per_layer_input": 32,
    r"num_filters": 8,  # An audio codec doubles them at each stage.
    r"num_res_blocks|channel_multiplier|num_residual_layers": 1,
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
    r".*(sizes?|dims?|dimension|channels?|width|units|rank|features)(_per_\w+|_list)?": WIDTH,
    r"d_model|n_embd|d_embed|d_latents|hidden_size_global|upsample_groups": WIDTH,
    r"num_queries|num_denoising|two_stage_num_proposals|num_latents|num_parallel_samples": 8,
    r"max_position_embeddings|n_positions": 512,
}

# Some default configs leave these unset, and their models cannot do without them.
_UNSET = {
    "vocab_size": VOCABULARY,
    "head_dim": HEAD,
    "num_key_value_heads": HEADS,
    "num_experts": EXPERTS,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": INNER,
    "prediction_length": 8,
    "indexer_n_heads": HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}

_MAMBA_THEN_ATTENTION = ["linear_attention", "full_attention"]
_SMALL_EFFICIENTNET = {"image_size": 64, "width_coefficient": 0.05, "depth_coefficient": 1.0}

# Settings that the rules get wrong, by the model type of the config or sub-config.
_EXCEPTIONS = {
    "align_vision_model": _SMALL_EFFICIENTNET | {"width_coefficient": 1.0},
    "apertus1p5": {"image_token_offset": 96, "audio_token_offset": 128},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": LAYERS},
    "blip-2": {"image_token_index": 4},
    "chameleon": {"vocabulary_map": {"<image>": 4, "IMGIMGBZ": 5}},
    "cohere_asr_v2": {
        "alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 1}
    },
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [6, 5, 5],
            }
        }
    },
    "cvt": {"depth": [1, 2, 3]},
    "dac": {"encoder_hidden_size": 8},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": HEAD},
    "dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "efficientnet": _SMALL_EFFICIENTNET,
    "emu3": {"vocabulary_map": {"<image>": 4, "<|extra_200|>": 5, "<|visual token 000000|>": 6}},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH, "mamba_d_head": HEAD},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "gemma4_text": {"enable_moe_block": True},
    "glpn": {"hidden_sizes": [WIDTH] * 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "granitemoehybrid": {"layer_types": _MAMBA_THEN_ATTENTION},
    "inkling_vision": {"patch_size": 4, "text_hidden_size": WIDTH},
    "instructblip": {"image_token_index": 4},
    "instructblipvideo": {"video_token_index": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 192, "channel_shrink_ratio": 2},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "longcat_flash": {"head_dim": HEAD // 2, "qk_head_dim": HEAD},
    "mamba2": {"num_heads": 2 * HEADS},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mistral_large4_text": {"kv_source_layers": None},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    "muse_spark_audio": {"num_hidden_layers": 4, "depths": [1] * 4},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "paddleocr_vl_text": {"head_dim": 128},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": INNER},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 32]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "sam_vision_model": {"num_pos_feats": WIDTH // 2},
    "sam_hq_vision_model": {"num_pos_feats": WIDTH // 2},
    "shieldgemma2": {"yes_token_index": 4, "no_token_index": 5},
    "step3p5": {"sliding_window": 8},
    "superpoint": {"keypoint_decoder_dim": 65},
    "swin2sr": {"num_heads": [HEADS] * 6},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "vivit": {"num_frames": 2},
    "xlstm": {"hidden_size": 4 * WIDTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}

# The classes that users load, the likeliest first.
_TASKS = """IMAGE_TEXT_TO_TEXT MULTIMODAL_LM SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM
CAUSAL_LM IMAGE_CLASSIFICATION OBJECT_DETECTION UNIVERSAL_SEGMENTATION SEMANTIC_SEGMENTATION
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
    cut = {name: _limited(name, [column[i] for i in chosen]) for name, column in lists.items()}
    return cut | {counter: len(chosen), "num_hidden_layers": len(chosen)}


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


def _fit_rotary_sections(config, settings):
    """Multimodal rotary embeddings share a head's frequencies among time, height and width."""
    rope = settings.get("rope_parameters") or {}
    if "mrope_section" in {*rope, *(getattr(config, "ignore_keys_at_rope_validation", ()) or ())}:
        head = settings.get("qk_rope_head_dim") or HEAD * rope.get("partial_rotary_factor", 1)
        third, rest = divmod(int(head) // 2, 3)
        rope["mrope_section"] = [third, third, third + rest]


def _fit_backbone_outputs(config, settings):
    indices = config._out_indices
    for name in ("_out_indices", "_out_features"):
        settings.pop(name, None)
    if len(config.stage_names) - 1 == getattr(config, "num_hidden_layers", None) > 5:
        settings["num_hidden_layers"] = max(LAYERS, len(indices))
        indices = list(range(1, len(indices) + 1))
    settings["out_indices"] = indices


def _without_timm(config):
    if config.model_type != "timm_backbone":
        return config
    return transformers.ResNetConfig(out_indices=config.out_indices)


def _small_value(field, value, depth, tokens):
    name = field.name
    if isinstance(value, PreTrainedConfig):
        return _shrunk(_without_timm(value), tokens).to_dict()
    if value is None:
        return _UNSET.get(name)
    small = _layer_numbers(name, _special_token(name, _limited(name, value), tokens), depth)
    # The config works these out again from the small sizes.
    is_derived = field.default in (None, "auto") and type(value) is int and "_id" not in name
    return field.default if is_derived and not re.search("head|expert|vocab", name) else small


def _shrunk(config, tokens):
    cut = _one_layer_of_each_kind(config)
    depth = cut.get("num_hidden_layers", LAYERS)
    values = vars(config)
    values = values | {alias: values[n] for alias, n in config.attribute_map.items() if n in values}
    settings = {
        field.name: _small_value(field, copy.deepcopy(values[field.name]), depth, tokens)
        for field in dataclasses.fields(config)
        if field.init and field.name in values
    }
    settings |= {name: cut[name] for name in cut.keys() & settings.keys()}
    if getattr(config, "_out_indices", None):
        _fit_backbone_outputs(config, settings)
    if "depths" in settings and type(settings.get("embed_dim")) is int:
        settings["embed_dim"] = 32  # It doubles at each stage.
    image, patch = settings.get("image_size"), settings.get("patch_size")
    if type(image) is type(patch) is int and image > 16 * patch >= 128:
        settings["image_size"] = 8 * patch
    for name in settings.keys() & {"mamba_n_heads", "mamba_num_heads"}:
        settings[name] = 2 * HEADS  # Mamba's inner width is twice the model's.
    _fit_rotary_sections(config, settings)
    for name, value in copy.deepcopy(_EXCEPTIONS.get(config.model_type, {})).items():
        is_part = isinstance(value, dict) and isinstance(settings.get(name), dict)
        settings[name] = settings[name] | value if is_part else value
    return type(config)(**settings)


def _model_class(model_type):
    config_class = CONFIG_MAPPING[model_type]
    if model_type in _CLASSES:
        return getattr(transformers, _CLASSES[model_type])
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS.split()]
    listed = []
    for table in [*tables, "MODEL_MAPPING_NAMES"]:
        if names := getattr(modeling_auto, table, {}).get(model_type):
            listed.append(getattr(transformers, names if isinstance(names, str) else names[0]))
    if listed:  # A type may have no classes of its own, and borrow another's.
        return next((found for found in listed if found.config_class is config_class), listed[0])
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
    vision = _setting(config, "vision_config", "backbone_config", "encoder", default=config)
    size = _pair(_setting(config, "image_size") or _setting(vision, "image_size", default=64))
    colours = _setting(vision, "num_channels", "in_channels", default=3)
    colours = colours if isinstance(colours, int) else 3
    patch = _pair(_setting(vision, "patch_size", default=16))
    frames = _setting(vision, "num_frames", "frames_per_clip", default=2)
    grid, sizes = torch.tensor([[1, 4, 4]]), torch.tensor([size])
    span = _setting(vision, "temporal_patch_size", default=1)
    flat = torch.randn(16, colours * span * math.prod(patch))
    image = torch.randn(1, colours, *size)
    yield {"pixel_values": image}
    yield {"pixel_values": image, "image_sizes": sizes}
    yield {"pixel_values": flat, "image_grid_thw": grid}
    yield {"hidden_states": flat, "grid_thw": grid}
    yield {"pixel_values": flat, "grid_thw": grid}
    yield {"pixel_values": flat.reshape(16, colours, -1, patch[1]), "image_grid_thw": grid}
    yield {
        "pixel_values": flat[None],
        "pixel_attention_mask": torch.ones(1, 16),
        "spatial_shapes": grid[:, 1:],
    }
    yield {"pixel_values": image[None]}
    yield {"pixel_values": image[None], "image_sizes": sizes}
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
    spectrogram, mask = torch.randn(1, bins, frames), torch.ones(1, frames, dtype=torch.long)
    yield {"input_features": spectrogram}
    yield {"input_features": spectrogram, "input_features_mask": mask}
    yield {"input_features": spectrogram.mT, "input_features_mask": mask}
    yield {"input_values": torch.randn(1, _setting(audio, "max_length", default=64), bins)}


def _time_series(config, accepted):
    length = config.context_length + max(_setting(config, "lags_sequence", default=[0]))
    yield {"past_values": torch.randn(1, length, _setting(config, "num_input_channels", default=1))}
    inputs = {
        "past_values": torch.randn(1, length),
        "past_observed_mask": torch.ones(1, length),
        "past_time_features": torch.zeros(1, length, 0),
        "future_values": torch.randn(1, 8),
        "future_time_features": torch.zeros(1, 8, 0),
    }
    yield {name: value for name, value in inputs.items() if name in accepted}


def _with_placeholders(model, words, image):
    """A prompt has one placeholder token for each vector that the vision tower makes."""
    token = _setting(model.config, "image_token_id", "image_token_index")
    if not (count := _setting(model.config, "num_query_tokens")):
        features = model.get_image_features(**image)
        count = sum(map(torch.numel, getattr(features, "pooler_output", features))) // WIDTH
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
    if config.model_type.startswith("musicgen"):  # It takes a row for each codebook.
        rows = words.repeat(getattr(config, "decoder", config).num_codebooks, 1)
        yield text | {"decoder_input_ids" if answer else "input_ids": rows}
    if "bbox" in accepted:
        text["bbox"] = torch.randint(16, (1, _TOKENS, 4)).cumsum(-1)
    if "qformer_input_ids" in accepted:
        answer["qformer_input_ids"] = words
    for medium in (medium for medium in media if medium.keys() <= accepted):
        if text and _setting(config, "image_token_id", "image_token_index"):
            try:
                yield _with_placeholders(model, words, medium) | answer
            except Exception:  # The tower takes its image in another way.
                continue
        else:
            yield text | answer | medium
            yield answer | medium
    if text:
        yield text | answer
    if "past_values" in accepted:
        yield from _time_series(config, accepted)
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


def _located(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if "/models/" in f.filename), frames[-1])
    return f"{Path(frame.filename).name}:{frame.lineno}: {error.__cause__ or error}"


@torch.no_grad()
def _working_inputs(model):
    failures = []
    for inputs in _candidate_inputs(model):
        try:
            results = outputs(model, inputs)
        except Exception as error:  # The next candidate may fit.
            failures.append(_located(error))
            continue
        if results and not any(result.isnan().any() for result in results):
            return inputs
        failures.append("its results are NaN, or not floats")
    if not failures:
        raise NoTinyModel("takes inputs of no known kind", str(inspect.signature(model.forward)))
    raise NoTinyModel("does not run", "; ".join(dict.fromkeys(failures)))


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
            weights = dict(model_class(copy.deepcopy(config)).named_parameters())
        if sum(map(torch.numel, weights.values())) > _MOST_PARAMETERS:
            name = max(weights, key=lambda name: weights[name].numel())
            raise NoTinyModel("stays too large", f"{name} is {list(weights[name].shape)}")
        model = model_class(config).float().eval()
    except NoTinyModel:
        raise
    except ImportError as error:
        raise NoTinyModel("needs another package", str(error)) from error
    except Exception as error:
        raise NoTinyModel("does not build", _located(error)) from error
    _perturb(model)
    return model, _working_inputs(model)
