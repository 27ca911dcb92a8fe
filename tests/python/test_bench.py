"""`tilewright bench`, and its checks of the results that it times."""

import json
from functools import partial

import numpy as np
import pytest

from extras import needs
from mhc_formulas import as_tuple
from tilewright.bench import (
    FAMILIES,
    GPU_FAMILIES,
    experts,
    graph,
    mhc,
    models,
    mx,
    scatter,
    softmax,
)
from tilewright.bench.checking import Reference, is_close
from tilewright.bench.environment import Environment
from tilewright.bench.timing import Contest, Peer, Workload
from tilewright.torch import MXLinear


@pytest.fixture
def last_row(cli, monkeypatch):
    """Runs one round of a family's last workload."""

    def run(families, family, *options):
        monkeypatch.setattr("tilewright.bench.timing.ROUNDS", 1)
        monkeypatch.setitem(families, family, families[family][-1:])
        status, out, err = cli("bench", family, "--no-compile", "--json", *options)
        (row,) = json.loads(out)["rows"]
        assert (status, row["correct"], row["failed_peers"]) == (0, True, {})
        assert f"\n1/1 {row['workload']}\n{row['workload']} " in err
        return row

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_it_checks_what_it_times(last_row, family):
    if family == "pyg":
        needs("torch_geometric")
    row = last_row(FAMILIES, family)
    assert family in ("calls", "pyg") or row["share_of_ceiling"]
    assert family in ("calls", "experts") or row["speedups"]


@pytest.mark.slow
@pytest.mark.parametrize("family", GPU_FAMILIES)
def test_it_checks_what_it_replays_on_a_gpu(last_row, gpu, family):
    row = last_row(GPU_FAMILIES, family, *gpu.options)
    assert family == "experts" or row["speedups"]
    assert row["share_of_ceiling"]


@pytest.mark.parametrize(
    ("got", "want", "magnitude", "close"),
    [
        (np.nan, np.nan, np.nan, True),
        (-np.inf, -np.inf, np.inf, True),
        (np.nan, 1, np.inf, False),
        (np.inf, -np.inf, np.inf, False),
        (1, np.inf, np.inf, False),
        (1, np.nan, np.nan, False),
        (100.0009, 100, 100, True),
        (100.0011, 100, 100, False),
        (9e-6, 0, 1, True),
        (11e-6, 0, 1, False),
        (0, 1e-30, 1e-30, False),
    ],
)
def test_the_check_follows_the_size_of_the_terms(got, want, magnitude, close):
    reference = Reference(np.float64([want]), np.float64([magnitude]))
    assert is_close(np.float32([got]), reference, 1e-5) == close


@pytest.mark.parametrize(
    "prepare",
    [
        partial(softmax._front, (40, 300), "bfloat16"),
        partial(softmax._gradient, (40, 300), "bfloat16"),
        partial(scatter._mean, 400, 64, "skewed"),
        partial(scatter._div, 40),
        partial(graph._sum, 40, "power-law"),
        partial(graph._with_backward, "mean", 40, "random"),
        partial(graph._with_backward, "max", 40, "power-law"),
    ],
)
def test_a_row_tells_right_from_wrong_however_small_its_values(prepare, monkeypatch):
    monkeypatch.setattr("tilewright.bench.environment.COLD_BYTES", 0)
    env = Environment(compile_peers=False)
    normal = env.normal
    monkeypatch.setattr(env, "normal", lambda *arguments: normal(*arguments) * 2**-40)
    contest = prepare(env)
    result = contest.ours[0]()
    assert contest.is_correct(result)
    assert not contest.is_correct(result * 1.05)


@pytest.mark.parametrize("n", [2, 4, 8])
@pytest.mark.parametrize("prepare", [mhc._pre, mhc._layer, mhc._fused])
def test_the_hyper_connection_rows_tell_right_from_wrong(prepare, n, monkeypatch):
    monkeypatch.setattr("tilewright.bench.environment.COLD_BYTES", 0)
    contest = prepare(40, n, 24, Environment(compile_peers=False))
    results = contest.ours[0]()
    assert contest.is_correct(results)
    assert all(contest.is_correct(calls[0]()) for calls in contest.peers.values())
    for i, result in enumerate(results):
        assert not contest.is_correct([*results[:i], result * 1.05, *results[i + 1 :]])


MX_ROWS = {
    "exact": lambda format: partial(mx._cpu_matmul, mx._Product(9, 70, 96, "exact", format)),
    "fast": lambda format: partial(mx._cpu_matmul, mx._Product(9, 700, 96, "fast", format)),
    "float32": lambda format: partial(
        mx._cpu_matmul, mx._Product(9, 70, 96, "exact", format, True)
    ),
    "backward": lambda format: partial(mx._backward, mx._Product(9, 70, 96, format=format)),
    "experts": lambda format: partial(experts._forward, 9, "exact", format),
    "experts backward": lambda format: partial(experts._backward, 9, format),
}


@pytest.mark.parametrize("format", mx.NAME_ENDINGS)
@pytest.mark.parametrize("row", MX_ROWS)
def test_the_mx_rows_tell_right_from_wrong(row, format, monkeypatch):
    monkeypatch.setattr("tilewright.bench.environment.COLD_BYTES", 0)
    monkeypatch.setattr(experts, "WIDTH", 96)
    contest = MX_ROWS[row](format)(Environment(compile_peers=False))
    result = contest.ours[0]()
    assert contest.is_correct(result)
    for part in as_tuple(result):
        right = part.clone()
        part *= 1.05
        assert not contest.is_correct(result)
        part.copy_(right)


def test_the_nvfp4_quantiser_is_judged_by_all_three_parts(monkeypatch):
    monkeypatch.setattr("tilewright.bench.environment.COLD_BYTES", 0)
    contest = mx._quantize(96, "nvfp4", Environment(compile_peers=False))
    parts = contest.ours[0]()
    assert contest.is_correct(parts)
    for i in (0, 1, 4):
        assert not contest.is_correct([*parts[:i], parts[i] + 1, *parts[i + 1 :]])


def test_it_shows_a_wrong_result_and_a_failing_peer(cli, monkeypatch):
    contest = Contest([dict], lambda result: result != {}, peers={"broken": [lambda: 1 / 0]})
    monkeypatch.setitem(FAMILIES, "calls", [Workload("[red]", lambda env: contest)])
    status, out, _ = cli("bench", "calls")
    assert status == 1
    assert "[red] WRONG RESULT" in out
    assert "broken failed: ZeroDivisionError" in out


def test_it_prints_each_row_at_once_and_goes_on_after_a_failure(cli, capsys, monkeypatch, tmp_path):
    needs("matplotlib")
    printed = []

    def works(env):
        return Contest([dict], lambda result: True, peers={"a peer": [dict]}, rounds=1)

    def fails(env):
        printed.append(capsys.readouterr())
        raise RuntimeError("CUDA error: out of memory\nFor debugging consider this and that")

    rows = [Workload("first", works), Workload("second", fails), Workload("the third", works)]
    monkeypatch.setitem(FAMILIES, "calls", rows)
    status, out, _ = cli("bench", "calls")
    first, (second, third, summary) = printed[0].out.splitlines()[-1], out.splitlines()
    assert (first.split()[0], first.index("a peer")) == ("first", third.index("a peer"))
    assert second == "second FAILED: RuntimeError: CUDA error: out of memory"
    assert (status, summary) == (1, "Of 3 rows, 1 failed and 0 gave a wrong result.")

    status, out, _ = cli("bench", "calls", "--json", "--plot", tmp_path / "chart.svg")
    assert (status, printed[1].out, "a peer" in printed[1].err) == (1, "", True)
    report, chart = json.loads(out), (tmp_path / "chart.svg").read_text()
    assert [row["workload"] for row in report["rows"]] == ["first", "the third"]
    assert report["failed_rows"] == {"second": "RuntimeError: CUDA error: out of memory"}
    assert [row.name in chart for row in rows] == [True, False, True]


def test_it_marks_a_less_precise_peer_and_draws_the_fastest_that_does_the_job(
    cli, monkeypatch, tmp_path
):
    needs("matplotlib")
    peers = {
        "coarse": Peer(lambda: [dict], share_of_job=1e6, less_precise="a short weight"),
        "mark": Peer(lambda: [dict], share_of_job=1e12, is_yardstick=True),
        "equal": [dict],
    }
    contest = Contest([dict], lambda result: True, peers=peers, rounds=1)
    monkeypatch.setitem(FAMILIES, "calls", [Workload("a row", lambda env: contest)])
    status, out, _ = cli("bench", "calls", "--plot", tmp_path / "chart.svg")
    assert (status, out.count("less precise: a short weight")) == (0, 1)
    chart = (tmp_path / "chart.svg").read_text()
    assert [f"x {name}" in chart for name in peers] == [True, False, False]
    assert "x coarse (less precise)" in chart


@pytest.mark.parametrize("name", ["chart.txt", "missing/chart.png"])
def test_a_chart_that_cannot_be_written_is_refused_before_the_run(cli, tmp_path, name):
    status, _, err = cli("bench", "--plot", tmp_path / name)
    assert (status, err.count("\n")) == (2, 1)
    assert "--plot must" in err


@pytest.mark.filterwarnings("ignore")  # transformers' and PEFT's advice
def test_the_model_rows_tell_right_from_wrong(cli, monkeypatch):
    needs("transformers")
    needs("peft")
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    monkeypatch.setattr(models, "SHAPE", sizes | {"num_attention_heads": 2})
    monkeypatch.setattr(models, "_ROUNDS", 1)

    def verdicts():
        rows = json.loads(cli("bench", "models", "--no-compile", "--json")[1])["rows"]
        assert all(row["speedups"] for row in rows)
        return [row["correct"] for row in rows]

    assert verdicts() == [True] * 5
    forward = MXLinear.forward
    monkeypatch.setattr(MXLinear, "forward", lambda layer, x: 1.2 * forward(layer, x))
    assert verdicts() == [False] * 5
