"""`verify` fails each wrong kernel and names its mistake, and passes each honest one."""

from functools import partial

import numpy as np
import pytest

from npu_kernels import honest, run
from npu_kernels.wrong import WRONG
from tilewright._testbench.judging import Rules, find_cause, judge
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.samples import Recipe, Sample
from tilewright._testbench.shrinking import MOST_RUNS, shrink
from tilewright._testbench.verifying import edge_cases, overall_cause, try_case, try_cases
from tilewright.cli.device import Device

RULES = Rules()


def verify(name, seed=0):
    """The first failure, what it shrinks to, the cause, and the runs that shrinking took."""
    op, dtype, _, function = WRONG[name]
    kernel, trials, attempts = partial(run, function), [], []
    for trial in try_cases(edge_cases(SAMPLED[op], dtype, RULES.hardware, seed), kernel, RULES):
        trials.append(trial)
        if not trial.verdict.passed and op != "non_finite_check":  # whose cause needs every flag
            break
    first = next((trial for trial in trials if not trial.verdict.passed), None)
    assert first, "it passed"
    smallest = shrink(first, lambda case: attempts.append(case) or try_case(case, kernel, RULES))
    return first, smallest, overall_cause(trials, smallest, RULES), len(attempts)


def test_every_operator_has_wrong_kernels_and_honest_ones():
    assert {wrong.op for wrong in WRONG.values()} == set(honest.HONEST) == set(SAMPLED)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails_and_its_cause_is_named(name):
    first, smallest, cause, runs = verify(name)
    assert (cause and cause.name) == WRONG[name].cause
    assert not smallest.verdict.passed
    assert sum(smallest.case.recipe.op.shape) < sum(first.case.recipe.op.shape)
    assert runs <= MOST_RUNS


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("front_sums_whole_blocks", (1, 9), "the last column of 9"),
        ("front_drops_one_term_of_long_rows", (2, 98305), "it stops after 98304"),
        ("gradient_sums_each_tile_alone", (1, 2049), "each tile of 2048 columns"),
        ("front_rounds_the_share_down", (41, 1), "when 41 are divided among 40 cores"),
        ("mhc_does_one_buffer_of_a_row", (1, 1, 2176), "after the first 4096 bytes of a row"),
        ("flag_is_assigned_in_the_loop", (1, 1), "only the last tensor counts"),
        ("product_has_a_bias_of_128", (1, 8, 1), "0.5 times"),
    ],
)
def test_shrinking_ends_at_the_edge(name, shape, words):
    _, smallest, cause, _ = verify(name)
    assert smallest.case.recipe.op.shape == shape
    assert words in cause.text


def test_shrinking_stops_before_two_mistakes_look_alike():
    assert (
        "in b_scale, each block takes the previous"
        in verify("product_loads_the_scale_late")[2].text
    )


@pytest.mark.parametrize("op", SAMPLED)
def test_honest_kernels_pass_on_20_seeds(op):
    kind = SAMPLED[op]
    for seed in range(20):
        for case in edge_cases(kind, kind.dtypes[seed % len(kind.dtypes)], RULES.hardware, seed):
            sample = case.recipe.make()
            for kernel in honest.HONEST[op]:
                verdict = judge(sample, run(kernel, sample).result, RULES)
                assert verdict.passed, (case, kernel, verdict.summary)


@pytest.mark.parametrize("op", SAMPLED)
def test_our_own_kernels_pass(op):
    for dtype in SAMPLED[op].dtypes:
        for case in edge_cases(SAMPLED[op], dtype, RULES.hardware):
            sample = case.recipe.make()
            verdict = judge(sample, Device().compute(sample), RULES)
            assert verdict.passed, (case, verdict.summary)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("op", ["softmax_grad_front", "softmax_grad"])
def test_one_lost_term_shows_in_a_row_of_a_million(op, dtype):
    sample = Recipe(SAMPLED[op]((1, 2**20), dtype)).make()
    kernel = honest.front if op == "softmax_grad_front" else honest.gradient
    for terms, passes in [(slice(None), True), (slice(-1), False), (slice(1, None), False)]:
        result = kernel(
            **sample.inputs, add=lambda all, kept=terms: honest.one_by_one(all[:, kept])
        )
        assert judge(sample, result, RULES).passed == passes


@pytest.mark.parametrize("depth", [64, 4096, 65536])
def test_a_matrix_unit_that_truncates_passes_but_not_without_its_last_term(depth):
    sample = Recipe(SAMPLED["mx_matmul"]((4, 4, depth), "float32")).make()
    a, b = honest.operands(**sample.inputs)
    total = np.zeros((4, 4), np.float32)
    for k in range(0, depth, 16):
        exact = total + a[:, k : k + 16].astype("d") @ b[:, k : k + 16].T
        total = (exact.view("u8") >> 29 << 29).view("d").astype(np.float32)
    assert judge(sample, total, RULES).passed
    assert judge(sample, a[:, :-1] @ b[:, :-1].T, RULES).details["wrong"] == 16


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("terms", ["equal", "absorbed", 1, 2, 3, 5])
def test_sums_pass_whose_roundings_all_go_one_way(terms, step):
    """A number stands for a softmax whose logits have that standard deviation."""
    if isinstance(terms, str):
        column = np.r_[1, np.full(100_000, 0.1 if terms == "equal" else 2.0**-25)]
    else:
        column = np.exp(np.random.default_rng(terms).normal(0, terms, 100_000))
    column = (column / column.sum()).astype(np.float32)[::step]
    row = Sample(
        SAMPLED["softmax_grad_front"]((1, len(column)), "float32"),
        {"dy": np.ones_like(column)[None], "y": column[None]},
    )
    segment = Sample(
        SAMPLED["scatter_mean"]((len(column), 1, 1), "float32"),
        {"src": column[:, None], "index": np.zeros(len(column), np.int32)},
    )
    for sample in (row, segment):
        for kernel in honest.HONEST[sample.op.name]:
            assert judge(sample, run(kernel, sample).result, RULES).passed, kernel


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("gradient_swaps_its_inputs", (1100, 1000), "(tried on rows 0 to 261)"),
        (
            "product_takes_the_high_nibble_first",
            (300, 300, 4800),
            "rows 0 to 53 and columns 0 to 53",
        ),
        ("mean_stores_without_adding", (20_000, 110, 9), "(tried on columns 0 to 12)"),
        ("front_rounds_the_share_down", (1100, 1000), "after the first 1080 rows"),
    ],
)
def test_a_large_sample_is_diagnosed_from_a_part(name, shape, words):
    op, dtype, cause, kernel = WRONG[name]
    sample = Recipe(SAMPLED[op](shape, dtype)).make()
    result = run(kernel, sample).result
    verdict = judge(sample, result, RULES)
    find_cause(verdict, sample, result, RULES)
    assert (verdict.cause.name, words in verdict.cause.text) == (cause, True), verdict.cause


@pytest.mark.parametrize("op", sorted(set(SAMPLED) - {"non_finite_check"}))
def test_garbage_gets_no_name(op):
    random = np.random.default_rng(0)
    for dtype in SAMPLED[op].dtypes:
        sample = edge_cases(SAMPLED[op], dtype, RULES.hardware)[0].recipe.make()
        for share in (0.003, 0.3, 1):
            result = sample.golden.copy()
            spoiled = random.random(result.shape) < share
            result[spoiled] = random.standard_normal(spoiled.sum())
            verdict = judge(sample, result, RULES)
            find_cause(verdict, sample, result, RULES)
            assert (verdict.passed, verdict.cause) == (False, None)
