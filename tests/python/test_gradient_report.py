"""`gradient_report` and its PyTorch operators."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given

import tilewright as tw
import tilewright.torch
from backends import BF16, FLOATS, capture, normal, random_shape, seeds
from tilewright.bench import finite as bench
from tilewright.bench.environment import Environment


@given(random=seeds)
def test_random_lists(backend, random):
    dtypes = [*FLOATS, np.float64]
    arrays = [
        normal(random, random_shape(random, [0, 1, 2, 3], 40), dtypes[random.integers(4)])
        for _ in range(random.integers(1, 6))
    ]
    for array in arrays:
        if array.size and random.random() < 0.2:
            array.flat[random.integers(array.size, size=3)] = random.choice([np.nan, -np.inf], 3)
    wide = [array.astype(np.float64) for array in arrays]
    tensors = [backend.strided(array, random) for array in arrays]

    norm = backend.on_any_threads(lambda: tw.gradient_report(tensors).norm)
    assert (norm.dtype, norm.shape) == (np.float64, ())
    np.testing.assert_allclose(norm, np.sqrt(sum((w * w).sum() for w in wide)), rtol=5e-7)
    report = tw.gradient_report(tensors)
    assert backend.get(report.nan_count).dtype == np.int64
    assert backend.list(report.nan_count) == [np.isnan(w).sum() for w in wide]
    assert backend.list(report.inf_count) == [np.isinf(w).sum() for w in wide]


@pytest.mark.parametrize(
    ("tensors", "dtype", "norm", "nans", "infs"),
    [
        ([[1, np.inf]], BF16, np.inf, [0], [1]),
        ([[1e20] * 100], np.float32, 1e21, [0], [0]),
        ([[1], [2, np.nan], [np.inf]], np.float32, np.nan, [0, 1, 0], [0, 0, 1]),
        ([[3e-30], [], [4e-30]], np.float32, 5e-30, [0] * 3, [0] * 3),
        ([[3e300], [4e300]], np.float64, 5e300, [0, 0], [0, 0]),
        ([[3e-300, 4e-300]], np.float64, 5e-300, [0], [0]),
        ([[1e308] * 4], np.float64, np.inf, [0], [0]),  # the norm does not decide the counts
    ],
)
def test_known_answers(backend, tensors, dtype, norm, nans, infs):
    report = tw.gradient_report(backend.put(values, dtype) for values in tensors)
    np.testing.assert_allclose(backend.get(report.norm), norm, rtol=1e-7)
    assert (backend.list(report.nan_count), backend.list(report.inf_count)) == (nans, infs)


def test_a_broadcast_element_counts_each_time(kind):
    rows = [kind.broadcast(kind.put(row, np.float32), (4, 2)) for row in ([3, 4], [1, np.inf])]
    assert kind.list(tw.gradient_report(rows[0]).norm) == 10
    assert kind.list(tw.gradient_report(rows).inf_count) == [0, 4]


def test_an_empty_list_and_a_wrong_one():
    assert [part.tolist() for part in tw.gradient_report([])] == [0, [], []]
    with pytest.raises(TypeError, match=r"^gradient_report: tensors\[1\] must have dtype float32"):
        tw.gradient_report([np.ones(1), np.arange(1)])
    with pytest.raises(TypeError, match=r"^gradient_report: tensors must be a list .* got dict"):
        tw.gradient_report({"w": np.ones(1)})


@pytest.mark.parametrize(
    ("name", "options"), [("non_finite_check", ()), ("gradient_report", (2.0,))]
)
def test_the_torch_operators_pass_opcheck(name, options):
    tensors = [torch.randn(3, 4).T, torch.randn(5, dtype=torch.bfloat16)]
    results = torch.library.opcheck(
        getattr(torch.ops.tilewright, name).default, (tensors, *options)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_both_compile_with_dynamic_shapes():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def survey(a, b):
        report = tw.gradient_report([a, b])
        return tw.non_finite_check([a, b / 0]), report.norm, report.inf_count

    for size in (3, 8):
        flag, norm, infs = survey(torch.ones(size, requires_grad=True), torch.ones(2, size))
        assert (flag.tolist(), infs.tolist(), norm.requires_grad) == ([1], [0, 0], False)
        assert norm.item() == pytest.approx(math.sqrt(3 * size))


def test_an_iterator_survives_the_turn_to_the_dispatcher():
    report = tw.gradient_report(torch.empty(size, device="meta") for size in (1, 2, 3))
    assert (report.nan_count.shape, report.norm.device.type) == ((3,), "meta")


def test_a_cuda_graph_replays_it_afresh(gpu):
    values = gpu.put(np.ones(90_000), np.float32)
    graph, report = capture(lambda: tw.gradient_report([values]))
    for last, infs, norm in [(math.inf, 1, math.inf), (1, 0, 300)]:
        values[-1] = last
        graph.replay()
        assert (report.inf_count.item(), report.norm.item()) == (infs, pytest.approx(norm))


@pytest.mark.parametrize("prepare", [bench._report, bench._unscale])
def test_the_benchmark_rows_check_their_results(prepare, monkeypatch):
    monkeypatch.setattr("tilewright.bench.environment.COLD_BYTES", 0)
    contest = prepare([700, 90], "float16", Environment(compile_peers=False))
    for (peer,) in contest.peers.values():
        peer()
    assert contest.is_correct(contest.ours[0]())
