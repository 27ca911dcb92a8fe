"""Two gloo processes train adapters on a packed model: sharded, and data-parallel."""

import pickle
import sys
from pathlib import Path

import pytest
from torch import distributed, nn

from adapted_models import adapted, logits_and_gradients, lora, packed_copy, trainable, twin_of
from layer_problems import adapted_experts_problem, assert_all_near, linear_problem, with_gradients
from small_models import TOKENS
from two_ranks import join_two_ranks, run_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore")  # transformers' and PEFT's advice


def adapted_mixture(**options):
    return adapted(packed_copy(twin_of("gpt_oss"), **options), lora("gpt_oss"))


def run_rank(rank, folder):
    join_two_ranks(rank, folder)
    group = distributed.group.WORLD
    seen = {"sharded": logits_and_gradients(adapted_mixture(group=group))}
    function, inputs, _ = adapted_experts_problem(group, experts=1)
    seen["a rank without experts"] = with_gradients(function, inputs)
    with pytest.raises(NotImplementedError, match="no rank can read it whole"):
        linear_problem(group)[0].weight.float()

    model = nn.parallel.DistributedDataParallel(adapted_mixture())
    for _ in range(2):  # The second step fails if the first left a parameter without a gradient.
        model.zero_grad()
        model(TOKENS[rank, None], labels=TOKENS[rank, None]).loss.backward()
    seen["data-parallel"] = [p.grad for p in trainable(model).values()]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(seen))
    distributed.barrier()
    distributed.destroy_process_group()


def test_each_rank_gets_the_gradients_of_one_process(tmp_path):
    whole = logits_and_gradients(adapted(twin_of("gpt_oss"), lora("gpt_oss")))
    _, inputs, formula = adapted_experts_problem(experts=1)
    for seen in run_two_ranks(__file__, tmp_path):
        assert_all_near(seen["sharded"], whole, 1e-4)
        assert_all_near(seen["data-parallel"], whole[1:], 1e-4)
        assert_all_near(seen["a rank without experts"], with_gradients(formula, inputs))


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
