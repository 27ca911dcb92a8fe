"""A whole language model in transformers, packed and dense. It has SmolLM2-360M's shape."""

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

from tilewright.bench.environment import Environment, installed
from tilewright.bench.mx import has_bfloat16_units
from tilewright.bench.timing import Contest, Workload

SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
}
PEER = "transformers"

_PROMPT = 8
"""The tokens before those that a row decodes."""
_ROUNDS = 3
_ERROR = 0.1
"""In relative norm. Rounding to bfloat16 gives about 0.015."""


class _Models(NamedTuple):
    packed: Any
    dense: Any
    """It holds the packed weights' values, so that it can check the results too."""


def _make_models(dtype: str, env: Environment) -> _Models:
    """Every eighth layer and the tied embedding are MXFP8, and the other layers NVFP4."""
    from tilewright.torch import MXLinear, quantize_

    transformers = installed("transformers")
    env.torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True, eos_token_id=None)
    dense = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    dense.eval().requires_grad_(False)
    packed = copy.deepcopy(dense)
    wide = [f"layers.{layer}" for layer in range(0, config.num_hidden_layers, 8)]
    quantize_(packed, format="nvfp4", keep=wide)
    quantize_(packed, format="mxfp8", embeddings=True)
    for name, layer in packed.named_modules():
        if isinstance(layer, MXLinear):
            dense.get_submodule(name).weight.copy_(layer.dequantize())
    return _Models(packed, dense)


def _models(rows: int, env: Environment) -> _Models:
    """In the dtype in which PyTorch is faster at products of so many rows."""
    return env.shared(_make_models, "bfloat16" if rows == 1 or has_bfloat16_units() else "float32")


def _sharing_tensors(model: Any) -> Any:
    """A copy to change, which leaves the model as it is for the next row."""
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def _tokens(batch: int, length: int, env: Environment) -> Any:
    return env.tensor(env.random.integers(SHAPE["vocab_size"], size=(batch, length)))


def _is_near(got: Any, want: Any) -> bool:
    return bool((got.float() - want.float()).norm() <= _ERROR * want.float().norm())


def _contest(
    models: _Models, job: Callable[[Any], Callable[[], Any]], is_correct: Callable[[Any], bool]
) -> Contest:
    packed, dense = map(job, models)
    return Contest([packed], is_correct, peers={PEER: [dense]}, rounds=_ROUNDS)


def _with_compiled_steps(model: Any, env: Environment) -> Any:
    """Compiles the passes over one token, as the manual's recipe does."""
    model = _sharing_tensors(model)
    prompt = model.forward
    step = env.torch.compile(prompt, fullgraph=True, dynamic=False)
    model.forward = wraps(prompt)(
        lambda **inputs: (step if inputs["input_ids"].shape[1] == 1 else prompt)(**inputs)
    )
    model.generation_config.cache_implementation = "static"
    return model


def _generation(
    batch: int, length: int, new_tokens: int, env: Environment, compiled: bool = False
) -> Contest:
    models = _models(batch if new_tokens > 1 else batch * length, env)
    prompt = _tokens(batch, length, env)
    options = {"attention_mask": env.torch.ones_like(prompt), "max_new_tokens": new_tokens}
    options |= {"return_dict_in_generate": True, "output_logits": True}

    def job(model: Any) -> Callable[[], Any]:
        model = _with_compiled_steps(model, env) if compiled else model
        return partial(model.generate, prompt, **options)

    def is_correct(got: Any) -> bool:
        want = models.dense(got.sequences[:, :-1], logits_to_keep=new_tokens).logits
        return _is_near(env.torch.stack(got.logits, 1), want)

    return _contest(models, job, is_correct)


def _lora_step(length: int, env: Environment) -> Contest:
    """With adapters of rank 16 on every linear layer. The step's size is 0, so all are alike."""
    import peft

    models, tokens = _models(length, env), _tokens(1, length, env)

    def job(model: Any) -> Callable[[], Any]:
        env.torch.manual_seed(0)
        config = peft.LoraConfig(r=16, target_modules="all-linear")
        model = peft.get_peft_model(_sharing_tensors(model), config).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = env.torch.optim.AdamW(trained, lr=0)

        def step() -> Any:
            optimizer.zero_grad()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            return trained[1].grad  # This factor's gradient has passed through every layer.

        return step

    return _contest(models, job, lambda got: _is_near(got, job(models.dense)()))


WORKLOADS = [
    *(
        Workload(f"360M model, first token after {length}", partial(_generation, 1, length, 1))
        for length in (32, 512)
    ),
    Workload("360M model, a LoRA step on 256 tokens", partial(_lora_step, 256)),
    Workload("360M model, decoding 24 tokens", partial(_generation, 1, _PROMPT, 24)),
    Workload("360M model, decoding 12 tokens for a batch of 16", partial(_generation, 16, 1, 12)),
]
COMPILED_WORKLOADS = [
    Workload(
        "360M model, decoding 24 tokens, both compiled",
        partial(_generation, 1, _PROMPT, 24, compiled=True),
    )
]
