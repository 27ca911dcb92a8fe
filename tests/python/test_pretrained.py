"""from_pretrained, against transformers running the dequantised weights."""

import copy
import os
import pickle
import re
import shutil

import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import small_models
from backends import GPUS
from checkpoints import assert_near
from processes import run_python
from small_models import (
    KINDS,
    TOKENS,
    dense_model,
    load_dense,
    logits,
    logits_and_gradient,
    packed_layers,
)
from tilewright._experts import mx_experts
from tilewright._mx import matmul_of_parts
from tilewright.torch import accelerate, from_pretrained, quantize_
from tilewright.torch._models import experts, linear

each_kind = pytest.mark.parametrize("kind_", KINDS)
DEVICES = ["cpu", "cuda"] if GPUS else ["cpu"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Holds a packed folder KIND and a dequantised KIND-twin."""
    root = tmp_path_factory.mktemp("models")
    for kind in KINDS:
        small_models.save_with_twin(dense_model(kind), root / kind, root / f"{kind}-twin")
    return root


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda kind: shutil.copytree(saved / kind, tmp_path / kind)


@pytest.mark.parametrize("place", DEVICES)
@each_kind
def test_it_matches_the_dequantised_twin(saved, kind_, place):
    model, twin = from_pretrained(saved / kind_, device=place), load_dense(saved / f"{kind_}-twin")
    assert isinstance(model, type(twin))
    assert type(model).__name__ == type(twin).__name__
    assert not any(module.training for module in model.modules())
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {place}
    assert {type(p) for p in model.parameters() if p.requires_grad} == {nn.Parameter}
    counts = {"llama": 14, "gpt2": 8, "mixtral": 10, "gpt_oss": 2, "deepseek_v4": 2}
    assert len(packed_layers(model)) == counts[kind_]
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings
    for got, want in zip(logits_and_gradient(model), logits_and_gradient(twin), strict=True):
        assert_near(got, want)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    written = model.generate(TOKENS.to(place), **options).cpu()
    assert torch.equal(written, twin.generate(TOKENS, **options))


def test_transformers_reads_our_gpt_oss_sample_as_we_do(saved):
    theirs = transformers.Mxfp4Config(dequantize=True)
    twin = load_dense(saved / "gpt_oss", quantization_config=theirs).float()
    assert_near(logits(from_pretrained(saved / "gpt_oss")), logits(twin))


def test_the_deepseek_sample_has_the_released_keys_and_its_draft_layer_is_passed_over(copy_of):
    folder = copy_of("deepseek_v4")
    want, tensors = logits(from_pretrained(folder)), small_models.read(folder)
    released = {
        "embed.weight": torch.float32,
        "layers.0.ffn.experts.10.w1.weight": torch.int8,
        "layers.0.ffn.experts.10.w1.scale": torch.float8_e8m0fnu,
        "layers.1.attn.wq_a.weight": torch.float8_e4m3fn,
        "layers.1.attn.indexer.wq_b.weight": torch.float8_e4m3fn,
        "layers.1.attn.kv_norm.weight": torch.float32,
        "layers.1.hc_attn_scale": torch.float32,
        "hc_head_fn": torch.float32,
    }
    assert {key: tensors[key].dtype for key in released} == released
    draft = {
        k.replace("layers.1", "mtp.0"): v.clone() for k, v in tensors.items() if "layers.1" in k
    }
    small_models.write(folder, tensors | draft)
    assert torch.equal(logits(from_pretrained(folder)), want)


def test_mimos_names_load_as_the_same_model(saved, copy_of):
    folder = copy_of("llama")
    tensors = small_models.read(folder)
    small_models.write(folder, {key.removesuffix("_packed"): v for key, v in tensors.items()})
    mimo = {"quant_method": "fp8", "store_dtype": "mxfp4", "weight_block_size": [128, 128]}
    small_models.edit_config(folder, quantization_config=mimo)
    assert torch.equal(logits(from_pretrained(folder)), logits(from_pretrained(saved / "llama")))


def test_a_loaded_deepseek_can_be_accelerated(saved):
    model = from_pretrained(saved / "deepseek_v4")
    assert accelerate(model)
    want = logits_and_gradient(load_dense(saved / "deepseek_v4-twin"))
    for pair in zip(logits_and_gradient(model), want, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("kind_", ["llama", "gpt_oss"])
def test_fast_precision_reaches_the_kernels(saved, kind_, monkeypatch):
    asked = []

    def recording(operator):
        def call(*arguments, **options):
            asked.extend(a for a in (*arguments, *options.values()) if isinstance(a, str))
            return operator(*arguments, **options)

        return call

    monkeypatch.setattr(linear, "matmul_of_parts", recording(matmul_of_parts))
    monkeypatch.setattr(experts, "mx_experts", recording(mx_experts))
    quantized = dense_model(kind_)
    quantize_(quantized, precision="fast")
    logits(quantized)
    got = logits(from_pretrained(saved / kind_, precision="fast"))
    assert set(asked) == {"fast"}
    want = logits(from_pretrained(saved / kind_))
    assert (got - want).abs().median() < 0.05 * want.std()
    with pytest.raises(ValueError, match="precision must be"):
        from_pretrained(saved / kind_, precision="quick")


class LargestFloats(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        is_new = isinstance(out, torch.Tensor) and not function.is_view
        if is_new and out.is_floating_point() and not out.is_meta:
            self.bytes = max(self.bytes, out.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("kind_", ["llama", "gpt_oss", "mixtral"])
def test_no_packed_weight_is_ever_expanded(kind_, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the mode sees only this thread
    model = dense_model(kind_, intermediate_size=512, num_hidden_layers=1)
    small_models.save_with_twin(model, tmp_path / "packed", tmp_path / "twin")
    with LargestFloats() as ours:
        from_pretrained(tmp_path / "packed", dtype=torch.float16)
    with LargestFloats() as dense:
        load_dense(tmp_path / "twin", dtype=torch.float16)
    assert ours.bytes < 512 * 64 * 2 <= dense.bytes


@pytest.mark.parametrize(
    ("kind_", "dtype"),
    [("llama", torch.float16), ("gpt_oss", "bfloat16"), ("deepseek_v4", torch.bfloat16)],
)
def test_dtypes_are_those_that_transformers_chooses(saved, kind_, dtype):
    if kind_ == "deepseek_v4" and Version(transformers.__version__) < Version("5.20"):
        pytest.skip("transformers' own DeepSeek-V4 runs only in float32")  # on a GPU machine
    model = from_pretrained(saved / kind_, dtype=dtype)
    twin = load_dense(saved / f"{kind_}-twin", dtype=dtype)
    ours, theirs = model.state_dict(), twin.state_dict()
    for key in ours.keys() & theirs.keys():
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)
    got, want = logits(model), logits(twin)
    assert got.dtype == want.dtype
    assert (got - want).abs().median() < 8 * torch.finfo(got.dtype).eps * want.std()


@each_kind
def test_copies_and_saved_forms_give_the_same_bits(saved, kind_, tmp_path):
    model = from_pretrained(saved / kind_)
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    refilled = copy.deepcopy(model)
    for tensor in refilled.state_dict().values():
        tensor.zero_()
    refilled.load_state_dict(model.state_dict())
    want = logits(load_dense(saved / f"{kind_}-twin"))
    assert_near(logits(model), want)
    for other in (refilled, pickle.loads(pickle.dumps(model)), from_pretrained(tmp_path)):
        assert torch.equal(logits(other), logits(model))


def test_changing_a_model_leaves_its_files_and_it_can_be_saved_over_them(copy_of):
    folder = copy_of("gpt_oss")
    before, model = (folder / "model.safetensors").read_bytes(), from_pretrained(folder)
    model.model.layers[0].mlp.experts.down_proj_scales.add_(1)
    assert (folder / "model.safetensors").read_bytes() == before
    want = logits(model)
    model.save_pretrained(folder)
    assert torch.equal(logits(model), want)
    assert torch.equal(logits(from_pretrained(folder)), want)


def test_a_whole_model_compiles():
    torch.compiler.reset()
    model = dense_model("gpt_oss", num_hidden_layers=1)
    quantize_(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_near(logits(compiled), logits(model))


def test_settings_come_from_the_folder_and_from_the_caller(copy_of):
    folder = copy_of("llama")
    transformers.GenerationConfig(max_new_tokens=3, min_new_tokens=3).save_pretrained(folder)
    model = from_pretrained(str(folder), attn_implementation="eager", rms_norm_eps=0.5)
    assert model.generate(TOKENS).shape == (2, 14)
    assert model.name_or_path == str(folder)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    with pytest.raises(TypeError, match="no setting 'rms_eps'"):
        from_pretrained(folder, rms_eps=0.5)
    with pytest.raises(TypeError, match="dtype must be"):
        from_pretrained(folder, dtype=torch.float64)


@pytest.mark.parametrize(
    "option", ["cache_dir", "local_files_only", "subfolder", "quantization_config"]
)
def test_an_option_of_transformers_loader_is_not_silently_dropped(saved, option):
    with pytest.raises(TypeError, match=f"no option '{option}'"):
        from_pretrained(saved / "llama", **{option: ""})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows(saved, copy_of, encoding):
    folder = copy_of("llama")
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(folder)
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    model = from_pretrained(folder)
    assert model.generation_config.max_new_tokens == 3
    assert torch.equal(logits(model), logits(from_pretrained(saved / "llama")))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_truncated_or_oversized_file_is_named(copy_of, name):
    file = copy_of("llama") / name
    for size in (file.stat().st_size // 2, 0, 2**33):
        os.truncate(file, size)
        with pytest.raises(ValueError, match=f"^{re.escape(str(file))}: "):
            from_pretrained(file.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 2**20}, r"embed_tokens\.weight \(\[96, 64\], not \[1048576, 64\]\)"),
        ({"num_hidden_layers": 40}, r"missing: model\.layers\.10\."),
        ({"num_hidden_layers": 2**40}, "num_hidden_layers must be at most 1024"),
    ],
)
def test_a_config_for_a_far_larger_model_is_refused_before_allocating(copy_of, changes, message):
    folder = copy_of("llama")
    small_models.edit_config(folder, **changes)
    with LargestFloats() as largest, pytest.raises(ValueError, match=message):
        from_pretrained(folder)
    assert largest.bytes < 1000


def test_a_name_that_is_no_folder_comes_from_the_hub(saved, monkeypatch):
    asked = []

    def download(name, revision, **_):
        asked.append((name, revision))
        return str(saved / "llama")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert from_pretrained("some/model", revision="v2").name_or_path == "some/model"
    for path in (saved / "absent", "./absent", "a/b/c"):
        with pytest.raises(FileNotFoundError, match="no such folder"):
            from_pretrained(path)
    assert asked == [("some/model", "v2")]


@pytest.mark.parametrize(
    ("kind_", "removed", "message"),
    [
        ("llama", r"model\.norm", r"1 missing: model\.norm\.weight"),
        ("llama", r"1\.mlp\.up_proj\.weight", r"1 missing: model\.layers\.1\.mlp\.up_proj\.weight"),
        ("llama", r"0\.mlp\.up_proj\.bias", r"1 missing: model\.layers\.0\.mlp\.up_proj\.bias"),
        ("llama", r"0\.mlp\.up_proj\.weight_scale", r"lacks its scale"),
        ("gpt_oss", r"1\.mlp\.experts\.down_proj_(blocks|scales)", r"1\.mlp\.experts\.down_proj"),
        ("deepseek_v4", r"1\.ffn\.experts\.7\.w3", r"expert 7 of .*1\.mlp\.experts\.gate_up_proj"),
        ("deepseek_v4", r"0\.attn\.wq_a\.scale", r"wq_a\.weight.* lacks its scale"),
    ],
)
def test_a_missing_tensor_is_named(copy_of, kind_, removed, message):
    folder = copy_of(kind_)
    tensors = small_models.read(folder)
    small_models.write(folder, {k: v for k, v in tensors.items() if not re.search(removed, k)})
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


BYTES = {"weight_packed": (96, 32), "weight_scale": (96, 2)}


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"model.extra": (3,)}, "1 unexpected: model.extra"),
        (
            {f"extra.{k}": v for k, v in BYTES.items()},
            "extra.weight_packed.* is no weight of Llama",
        ),
        ({f"lm_head.{k}": v for k, v in BYTES.items()}, "cannot be tied"),
        ({"model.layers.0.mlp.up_proj.weight": (96, 32)}, "both hold"),
        ({"model.norm.weight": (64,)}, "model.norm.weight.* must hold floats"),
    ],
)
def test_an_unexpected_tensor_is_named(copy_of, added, message):
    folder = copy_of("llama")
    extra = {key: torch.ones(shape, dtype=torch.uint8) for key, shape in added.items()}
    small_models.write(folder, small_models.read(folder) | extra)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def test_a_weight_that_is_both_packed_and_dense_is_named(copy_of):
    folder, name = copy_of("llama"), "model.layers.0.mlp.up_proj.weight"
    small_models.write(folder, small_models.read(folder) | {name: torch.ones(96, 64)})
    with pytest.raises(ValueError, match=f"'{name}' both packed and dense"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind_", "changes", "message"),
    [
        ("llama", {"intermediate_size": 128}, r"_proj\.weight_packed.* config\.json implies"),
        ("llama", {"vocab_size": 97}, r"embed_tokens\.weight \(\[96, 64\], not \[97, 64\]\)"),
        ("llama", {"model_type": "novel"}, "model_type must be one of transformers"),
        ("llama", {"model_type": ["llama"]}, "model_type must be one of transformers"),
        ("llama", {"hidden_size": "64"}, r"config\.json: transformers cannot use .*hidden_size"),
        ("llama", {"hidden_act": "sliu"}, r"config\.json: transformers cannot use .*sliu"),
        ("llama", {"num_key_value_heads": 0}, r"config\.json: transformers cannot use"),
        ("llama", {"quantization_config": "mxfp4"}, r"config\.json: "),
        (
            "deepseek_v4",
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 0]}},
            "weight_block_size must be two sizes",
        ),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "'awq', whose layouts"),
        (
            "llama",
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "transform_config": [1],
                }
            },
            "rotates activations",
        ),
        ("llama-twin", {}, "holds no MXFP4, NVFP4 or MXFP8 weights"),
        ("mixtral", {"num_local_experts": 4}, "past the 4 experts"),
        (
            "deepseek_v4",
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
            r"to scale tiles of \[128, 128\]",
        ),
    ],
)
def test_a_model_that_cannot_run_gets_the_reason(copy_of, kind_, changes, message):
    folder = copy_of(kind_)
    small_models.edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def test_only_from_pretrained_needs_transformers():
    result = run_python(
        "import sys, torch, tilewright.torch as tt\n"
        "print(tt.quantize_(torch.nn.Sequential(torch.nn.Linear(32, 2))))\n"
        "assert 'transformers' not in sys.modules\n"
        "sys.modules['transformers'] = None\n"
        "tt.from_pretrained('.')"
    )
    assert result.stdout == "['0']\n"
    assert "pip install 'tilewright[models]'" in result.stderr
