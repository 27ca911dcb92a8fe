"""Two gloo processes run every sharded scenario once, and the tests compare them with one."""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

import small_models
from checkpoints import same_bytes
from layer_problems import assert_all_near, experts_problem, linear_problem, with_gradients
from small_models import TOKENS, dense_model, logits_and_gradient
from tilewright.torch import from_pretrained, quantize_
from two_ranks import join_two_ranks, run_two_ranks

KINDS = ["llama", "gpt_oss", "deepseek_v4"]
FORMATS = ["mxfp4", "nvfp4", "mxfp8"]
MODELS = [*KINDS, *FORMATS, "stored mix"]
LAYERS = {
    "uneven rows": lambda group: linear_problem(group, rows=7),
    "one row": lambda group: linear_problem(group, rows=1),
    "uneven experts": lambda group: experts_problem(group, experts=5),
    "one expert": lambda group: experts_problem(group, experts=1),
    "NVFP4 rows": lambda group: linear_problem(group, rows=7, format="nvfp4"),
    "one NVFP4 row": lambda group: linear_problem(group, rows=1, format="nvfp4"),
    "NVFP4 experts": lambda group: experts_problem(group, experts=5, format="nvfp4"),
}


def outcome(model):
    return {
        "numbers": logits_and_gradient(model),
        "text": model.generate(TOKENS, max_new_tokens=3, do_sample=False),
        "state": {key: t.detach().clone() for key, t in model.state_dict(keep_vars=True).items()},
    }


def model_of(name, folder, group=None):
    if name not in FORMATS:
        return from_pretrained(folder / name, group=group)
    model = dense_model("gpt_oss", tie_word_embeddings=name == "nvfp4")
    quantize_(model, format=name, embeddings=name != "mxfp4", group=group)
    return model


def save_a_mix(folder):
    model = dense_model("mixtral", tie_word_embeddings=True)
    quantize_(model, format="nvfp4", embeddings=True, keep="layers.0")
    quantize_(model, format="mxfp8")
    model.save_pretrained(folder)


def run_rank(rank, folder):
    join_two_ranks(rank, folder)
    group, seen = distributed.group.WORLD, {}
    for name, problem in LAYERS.items():
        layer, inputs, _ = problem(group)
        seen[name] = with_gradients(copy.deepcopy(layer), inputs)
        if "uneven" in name:
            compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
            seen[f"{name}, compiled"] = with_gradients(compiled, inputs)
    for name in MODELS:
        model = model_of(name, folder, group)
        seen[name] = outcome(model)
        for wrong in (-1, small_models.VOCABULARY):
            with pytest.raises(IndexError):
                model.get_input_embeddings()(torch.tensor([wrong]))
        with pytest.raises(ValueError, match="only its share"):
            model.save_pretrained(folder / "refused")
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(model)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(seen))
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    for kind in KINDS:
        small_models.save_with_twin(dense_model(kind), folder / kind, folder / "twin")
    save_a_mix(folder / "stored mix")
    return run_two_ranks(__file__, folder)


@pytest.mark.parametrize("name", [*LAYERS, "uneven rows, compiled", "uneven experts, compiled"])
def test_a_sharded_layer_gives_the_whole_result_and_gradients(ranks, name):
    _, inputs, formula = LAYERS[name.removesuffix(", compiled")](None)
    assert_all_near(ranks[0][name], with_gradients(formula, inputs))
    assert_all_near(ranks[1][name], ranks[0][name], 0)


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_give_one_ranks_result_from_a_share_each(ranks, folder, name):
    want = outcome(model_of(name, folder))
    first, second = (seen[name] for seen in ranks)
    assert_all_near(first["numbers"], want["numbers"], 1e-4)
    assert_all_near(second["numbers"], first["numbers"], 0)
    assert first["text"].tolist() == second["text"].tolist() == want["text"].tolist()
    for key, whole in want["state"].items():
        if whole.itemsize == 1 or key.endswith("tensor_scale"):
            shares = [seen["state"][key] for seen in (first, second)]
            assert all(map(same_bytes, shares, whole.tensor_split(2))), key


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
