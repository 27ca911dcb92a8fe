import json

import pytest

from tilewright.bench import FAMILIES, GPU_FAMILIES
from tilewright.bench.timing import Contest, Workload


@pytest.fixture
def last_row(cli, monkeypatch):
    """Runs one round of a family's last workload."""

    def run(families, family, *options):
        monkeypatch.setattr("tilewright.bench.timing.ROUNDS", 1)
        monkeypatch.setitem(families, family, families[family][-1:])
        status, out, err = cli("bench", family, "--no-compile", "--json", *options)
        (row,) = json.loads(out)["rows"]
        assert (status, row["correct"], row["failed_peers"]) == (0, True, {})
        assert err.strip() == f"1/1 {row['workload']}"
        return row

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_it_checks_what_it_times(last_row, family):
    row = last_row(FAMILIES, family)
    assert family == "calls" or (row["speedups"] and row["share_of_ceiling"])


@pytest.mark.slow
@pytest.mark.parametrize("family", GPU_FAMILIES)
def test_it_checks_what_it_replays_on_a_gpu(last_row, gpu, family):
    row = last_row(GPU_FAMILIES, family, *gpu.options)
    assert row["speedups"]
    assert row["share_of_ceiling"]


def test_it_shows_a_wrong_result_and_a_failing_peer(cli, monkeypatch):
    contest = Contest([dict], lambda result: result != {}, peers={"broken": [lambda: 1 / 0]})
    monkeypatch.setitem(FAMILIES, "calls", [Workload("[red]", lambda env: contest)])
    status, out, _ = cli("bench", "calls")
    assert status == 1
    assert "[red] WRONG RESULT" in out
    assert "broken failed: ZeroDivisionError" in out
