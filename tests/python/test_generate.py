"""`generate`: data on which mistakes show, and folders that change whole."""

import errno
import itertools
import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.samples import Recipe

SAMPLE = ["scatter_mean", "s", "--shape", "64,64,4096"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs_of(op, *shape):
    return Recipe(SAMPLED[op](shape, "float32")).make().inputs


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_data_is_what_mistakes_show_on():
    softmax = inputs_of("softmax_grad", 20, 3000)
    assert softmax["y"].min() > 0
    np.testing.assert_allclose(softmax["y"].sum(1), 1, rtol=1e-5)
    assert (np.abs(softmax["dy"].mean(1)) > softmax["dy"].std(1) / 2).all()

    assert {0, 1, 70_001} <= set(inputs_of("scatter_mean_div", 20, 1)["count"])
    counts = np.bincount(inputs_of("scatter_mean", 1000, 1, 20)["index"])
    assert (len(counts), counts.min(), counts.max() > 333) == (20, 0, True)

    scales = inputs_of("mx_matmul", 50, 50, 256)["b_scale"].astype(int)
    assert np.ptp(scales) > 20
    assert np.diff(scales).all()


def test_plants_land_where_stated_and_are_recorded(cli):
    plants = ["t0:0=nan", "t1:-1=-inf", "t1:2=inf", "t2:1=-max"]
    options = itertools.chain(*(["--plant", plant] for plant in plants))
    cli("generate", "non_finite_check", "s", "--shape", "2,5,2", "--dtype", "float16", *options)
    values = np.concatenate([np.fromfile(f"s/input_t{i}.bin", "f2") for i in range(3)])
    np.testing.assert_equal(values[[0, 4, 6, 8]], [np.nan, np.inf, -np.inf, -65504])
    assert np.isfinite(values).sum() == 6
    assert json.loads(Path("s/sample.json").read_text())["plant"] == plants


def test_a_plant_may_be_a_number_or_bits(cli):
    arguments = ["generate", "non_finite_check", "s", "--shape", "4", "--dtype", "float16"]
    status, _, err = cli(*arguments, "--plant", "t0:0=0x10000")
    assert (status, "float16 has 16 bits" in err) == (2, True)
    values = ["-0", "1.5e3", "0x7C01", "1e9"]
    assert cli(*arguments, *(f"--plant=t0:{i}={value}" for i, value in enumerate(values)))[0] == 0
    assert np.fromfile("s/input_t0.bin", "u2").tolist() == [0x8000, 0x65DC, 0x7C01, 0x7C00]


@pytest.mark.parametrize(
    ("op", "shape", "plant", "spoiled"),
    [
        ("softmax_grad", "3,9", "dy:1,4=NaN", 9),
        ("softmax_grad_front", "3,9", "dy:1,4=+Inf", 8),
        ("scatter_mean", "9,4,3", "src:0,1=-inf", 1),
        ("mx_matmul", "3,5,40", "b_scale:2,1=nan", 3),
        ("mx_matmul", "3,5,40", "a:2,39=nan", 5),
    ],
)
def test_a_plant_reaches_the_golden_file(cli, op, shape, plant, spoiled):
    assert cli("generate", op, "s", "--shape", shape, "--plant", plant)[0] == 0
    (golden,) = [path for path in Path("s").glob("*/*") if path.parent.name != "input"]
    assert (~np.isfinite(np.fromfile(golden, "f"))).sum() == spoiled
    assert cli("check", "s")[0] == cli("check", "s", "--actual", golden)[0] == 0


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_changes_nothing(cli, exists):
    if exists:
        cli("generate", *SAMPLE)
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        status, _, err = cli("generate", *SAMPLE, "--seed", 2, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "cannot be written" in err) == (2, True)
    assert (contents(), Path("s").exists()) == (before, exists)


def visible(folder):
    files = {path.relative_to(folder): data for path, data in contents(folder).items()}
    return {path: data for path, data in files.items() if ".tilewright" not in str(path)}


@pytest.mark.parametrize(
    ("op", "old", "new"),
    [
        ("scatter_mean", "9,4,3", "8,5,3"),
        ("non_finite_check", "3,4", "5"),
        ("non_finite_check", "5", "3,4"),
    ],
)
def test_a_kill_at_any_moment_leaves_the_old_sample_or_the_new(cli, monkeypatch, op, old, new):
    """A copy before each change of a name is what a kill at that moment would leave."""
    cli("generate", op, "s", "--shape", old)
    copies, before, again = [], visible("s"), ["--shape", new, "--seed", 2, "--force"]

    def copying_first(change):
        def run(*arguments, **options):
            copies.append(shutil.copytree("s", f"moment{len(copies)}", symlinks=True))
            return change(*arguments, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        assert cli("generate", op, "s", *again)[0] == 0
    assert {visible(copy) == before for copy in copies} == {True, False}
    for copy in copies:
        assert visible(copy) in (before, visible("s"))
        assert cli("check", copy)[0] == cli("generate", op, copy, *again)[0] == 0
        assert visible(copy) == visible("s")
        assert not [p for p in Path(copy).rglob("*") if p.is_symlink() or p.name[0] == "."]


@pytest.mark.parametrize("has_links", [True, False])
def test_force_follows_a_linked_subfolder_and_needs_no_links(cli, monkeypatch, has_links):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    cli("generate", *SAMPLE)
    Path("s/input").rename("elsewhere")
    Path("s/input").symlink_to("../elsewhere")
    before = contents("elsewhere")
    if not has_links:
        monkeypatch.setattr(os, "symlink", refuse)
        monkeypatch.setattr(os, "link", refuse)
    assert cli("generate", *SAMPLE, "--seed", 2, "--force")[0] == cli("check", "s")[0] == 0
    assert contents("elsewhere").keys() == before.keys()
    assert contents("elsewhere") != before


def test_force_keeps_modes_and_other_files_and_refuses_a_protected_one(cli):
    arguments = ["generate", "mx_matmul", ".", "--shape", "2,2,2", "--force"]
    cli(*arguments)
    sample = list(contents())
    for path in sample:
        path.chmod(0o600)
    for name in ("kernel.cpp", "input/notes.txt", "input/bias.bin"):
        Path(name).write_text("mine")
    assert cli(*arguments, "--seed", 1)[0] == 0
    assert {path.stat().st_mode & 0o777 for path in sample} == {0o600}
    assert set(contents()) == {*sample, Path("kernel.cpp"), Path("input/notes.txt")}

    Path("input/b_4.bin").chmod(0o400)
    before = contents()
    status, _, err = cli(*arguments, "--seed", 2)
    assert (status, "b_4.bin: is read-only" in err, contents()) == (2, True, before)


def test_a_folder_name_cannot_steer_the_terminal(cli):
    out = cli("generate", "softmax_grad", "s\x1b[31m", "--shape", "2,2")[1]
    assert ("\x1b" in out, "s\\x1b[31m/sample.json" in out) == (False, True)
