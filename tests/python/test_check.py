"""`check --actual`: the proof of the folder, the rules, and the report of what is wrong."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from extras import needs
from npu_kernels import honest
from tilewright._testbench import workers
from tilewright._testbench.hardware import Hardware
from tilewright._testbench.operators import SAMPLED
from tilewright._testbench.standards import measure
from tilewright._testbench.verifying import edge_cases

RELEASED = Path(__file__).parent / "released/0.1.0-samples"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def golden_file(folder):
    (path,) = [*Path(folder).glob("output/golden.bin"), *Path(folder).glob("golden/*.bin")]
    return path


@pytest.fixture
def make(cli):
    """Generates the folder `s`, and returns its golden values."""

    def run(op, shape, dtype="float32", *options):
        assert (
            cli("generate", op, "s", "--shape", shape, "--dtype", dtype, "--force", *options)[0]
            == 0
        )
        if op != "non_finite_check":
            return np.fromfile(golden_file("s"), "f" if op == "softmax_grad_front" else dtype)
        return None

    return run


@pytest.fixture
def report(cli):
    def run(result, *options):
        result.tofile("a.bin")
        status, out, err = cli("check", "s", "--actual", "a.bin", "--json", *options)
        found = json.loads(out, parse_constant=pytest.fail)
        assert (status, err) == (0 if found["passed"] else 1, "")
        return found

    return run


@pytest.mark.parametrize("folder", sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def test_folders_of_release_0_1_0_still_check(cli, folder):
    op, shape, dtype = folder.name.split("-")
    arguments = [op, "--shape", shape.replace("x", ","), folder, "--dtype", dtype]
    assert cli("check", *arguments, "--save", "ours.bin")[0] == 0
    assert cli("check", *arguments, "--actual", "ours.bin")[0] == 0
    Path("ones.bin").write_bytes(b"\x3f" * Path("ours.bin").stat().st_size)
    assert cli("check", *arguments, "--actual", "ones.bin")[0] == 1


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "misstated"),
    [
        ("scatter_mean", "500,12,10", "float16", "--dtype bfloat16"),
        ("scatter_mean_div", "12,10", "bfloat16", "--dtype float16"),
        ("mhc_post", "3,4,10", "float16", "--dtype bfloat16"),
        ("mhc_post", "3,4,10", "float32", "--shape 4,3,10"),
        ("softmax_grad", "6,20", "float32", "--shape 20,6"),
        ("softmax_grad", "6,20", "float16", "--shape 6,10 --dtype float32"),
        ("softmax_grad_front", "6,20", "bfloat16", "--shape 6,10 --dtype float32"),
        ("mx_matmul", "7,10,77", "float32", "--shape 10,7,77"),
        ("mx_matmul", "1,6,100", "float32", "--shape 1,6,99"),
    ],
)
def test_a_misstated_sample_is_refused_with_what_would_fit(cli, make, op, shape, dtype, misstated):
    np.zeros_like(make(op, shape, dtype)).tofile("zeros.bin")
    status, out, err = cli("check", "s", "--actual", "zeros.bin", *misstated.split())
    fitting = f"--shape {shape}" + ("" if op == "mx_matmul" else f" --dtype {dtype}")
    assert (status, out) == (2, "")
    assert err.endswith(f"; the folder fits {fitting}\n")
    status, out, err = cli("check", "s", *misstated.split())
    assert (status != 0, fitting in out + err) == (True, True)
    Path("s/sample.json").unlink()
    assert fitting in cli("check", op, "s")[2]


def test_a_golden_file_that_has_a_mistake_judges_nothing(cli, make):
    make("mhc_post", "3,4,10")
    h_res = np.fromfile("s/input/h_res.bin", "f").reshape(3, 4, 4)
    h_res.swapaxes(1, 2).tofile("s/input/h_res.bin")
    status, _, err = cli("check", "s", "--actual", golden_file("s"))
    assert (status, "h_res is applied the wrong way round" in err) == (2, True)


def test_the_flag_has_no_golden_file_so_sample_json_is_not_overruled(cli, make):
    make("non_finite_check", "9", "float16", "--plant", "t0:3=inf")
    assert cli("check", "s")[0] == cli("check", "non_finite_check", "s")[0] == 1
    assert "says float16, but --dtype is bfloat16" in cli("check", "s", "--dtype", "bfloat16")[2]


def test_a_mean_without_its_last_tile_fails_in_bfloat16(make, report):
    make("scatter_mean", "10007,64,10", "bfloat16")
    src = np.fromfile("s/input/src.bin", "bfloat16").reshape(-1, 64)
    index = np.fromfile("s/input/index.bin", "i4")
    count = honest.counts(index, 10)[:, None]
    sums = honest.segment_sums(src[:9984], index[:9984], 10)
    assert report(honest.mean(src, index, 10))["passed"]
    cause = report((sums / count.clip(1)).astype("bfloat16"))["cause"]
    assert "leaves out the last 23 rows of 10007" in cause["text"]
    with np.errstate(invalid="ignore"):
        cause = report((sums / count).astype("bfloat16"))["cause"]
    assert (cause["name"], "have another cause" in cause["text"]) == ("division by zero", True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_tolerance_follows_the_values_however_small(make, report, dtype):
    golden = make("softmax_grad", "4,3000", dtype)
    assert report(golden)["passed"]
    assert np.median(np.abs(golden.astype("f"))) < 1e-3
    assert report(np.zeros_like(golden))["wrong"] >= 0.99 * np.count_nonzero(golden)
    assert report((golden.astype("f") * 1.02).astype(dtype))["wrong"] > golden.size / 2


def test_a_result_too_large_for_its_dtype_must_be_inf(make, report):
    golden = make(
        "mhc_post",
        "1,1,4",
        "float16",
        "--plant",
        "x:0,0,1=max",
        "--plant",
        "h_out:0,1=max",
        "--plant",
        "h_out:0,2=nan",
    )
    assert (np.isposinf(golden[1]), np.isnan(golden[2]), report(golden)["passed"]) == (True,) * 3
    for at, value in [(1, -np.inf), (1, np.nan), (1, 1), (2, np.inf), (2, 0), (0, np.inf)]:
        result = golden.copy()
        result[at] = value
        assert report(result)["wrong"] == 1


def test_wrong_elements_are_located_on_each_axis_and_by_kind(cli, make, report):
    result = make("mhc_post", "30,4,50").reshape(30, 4, 50)
    result[28:] = 0
    result[3:5, 1, 10:20] = np.nan
    found = report(result)
    assert [axis["ranges"] for axis in found["where"]] == [[[3, 4], [28, 29]], [[0, 3]], [[0, 49]]]
    assert found["values"] == {"zero": 400, "NaN": 20}
    assert [axis["ranges"] for axis in found["where_by_value"]["NaN"]] == [
        [[3, 4]],
        [[1, 1]],
        [[10, 19]],
    ]
    out = cli("check", "s", "--actual", "a.bin")[1]
    assert "  tokens    3 to 4, 28 to 29 (4 of 30)\n  streams   all 4\n" in out
    assert "after the first 28 tokens is never written" in out


def test_a_copy_of_the_input_and_a_repeating_pattern_are_recognised(cli, make, report):
    result = make("softmax_grad", "100,16").reshape(100, 16)
    result[9::10] = np.fromfile("s/input/input_x.bin", "f").reshape(100, 16)[9::10]
    assert report(result)["values"] == {"a copy of dy": 160}
    assert "9, 19, and so on every 10, up to 99" in cli("check", "s", "--actual", "a.bin")[1]


@pytest.mark.parametrize(
    ("op", "shape", "position", "involved"),
    [
        ("softmax_grad_front", "960,960", 959 * 8, [(39, [[1, 1]], 2)]),  # in steps of 16 and 8
        ("softmax_grad", "960,960", 24 * 960 + 5, [(1, [[0, 0]], 2)]),
        ("scatter_mean_div", "1,20480", 512 + 64, [(1, [[1, 1]], 8)]),  # in pieces of 64
        ("mhc_post", "80,4,64", 3 * 256 + 200, [(1, [[0, 0]], 1)]),
    ],
)
def test_a_failure_is_placed_in_the_plan(make, report, op, shape, position, involved):
    result = make(op, shape)
    result[position] = np.nan
    assert "plan" not in report(result)
    plan = report(result, "--workers", 40, "--fast-memory", "192K")["plan"]
    assert [tuple(worker.values()) for worker in plan["involved"]] == involved


@pytest.mark.parametrize(
    ("op", "shape"),
    [("mx_matmul", "300,500,64"), ("scatter_mean", "9,700,5"), ("scatter_mean", "9,600,2000")],
)
def test_the_first_and_last_elements_belong_to_the_first_and_last_workers(make, report, op, shape):
    for position in (0, -1):
        result = make(op, shape)
        result[position] = np.nan
        plan = report(result, "--workers", 4)["plan"]
        assert [each["worker"] for each in plan["involved"]] == [position % plan["workers"]]


@pytest.mark.parametrize("op", SAMPLED)
def test_the_wording_of_every_plan_is_one_that_we_read(op):
    """If a plan's wording changes, the forms in `_testbench/workers.py` must change with it."""
    hardware = Hardware((40,))
    for case in edge_cases(SAMPLED[op], None, hardware):
        sample = case.recipe.make()
        masks = [np.ones(array.shape, bool) for array in sample.inputs.values()]
        wrong = masks if op == "non_finite_check" else np.ones(sample.op.result_file().shape, bool)
        placement = workers.place(sample, wrong, hardware)
        assert [each.worker for each in placement.involved] == list(range(placement.workers))


def test_a_plan_in_other_words_is_refused_and_not_misread(cli, make, monkeypatch):
    (-make("softmax_grad", "99,64")).tofile("a.bin")
    plan = workers.cpu_plan
    monkeypatch.setattr(workers, "cpu_plan", lambda *a: plan(*a) | {"tile": "64 columns x 3 rows"})
    status, _, err = cli("check", "s", "--actual", "a.bin", "--workers", 40)
    assert (status, "cannot place errors in this plan" in err) == (2, True)


def test_a_wrong_result_from_before_the_inputs_is_called_stale(cli, make):
    make("softmax_grad", "5,9").tofile("a.bin")
    os.utime("a.bin", (1, 1))
    assert "older" not in cli("check", "s", "--actual", "a.bin")[1]
    make("softmax_grad", "5,9", "float32", "--seed", 1)
    assert "a.bin is older than the inputs" in cli("check", "s", "--actual", "a.bin")[1]
    assert json.loads(cli("check", "s", "--actual", "a.bin", "--json")[1])["stale"]
    os.utime("a.bin")
    assert "older" not in cli("check", "s", "--actual", "a.bin")[1]


def test_a_missed_nan_is_located(cli, make, report):
    make("non_finite_check", "90,17,1025", "float16", "--plant", "t2:-1=nan")
    assert report(np.float32([1]))["passed"]
    assert report(np.float32([0]), "--workers", 8)["plan"]["involved"][0]["worker"] == 7
    out = cli("check", "s", "--actual", "a.bin")[1]
    assert "input_t2.bin: 1024 (the last 1 of 1025), in a partial 32-byte block" in out


@pytest.mark.parametrize(
    ("size", "reason"),
    [(5 * 16 * 4, "rows of 9 padded to 16"), (5 * 9 * 2, "16-bit elements"), (20, "one value")],
)
def test_a_result_of_another_size_is_explained(cli, make, size, reason):
    make("softmax_grad", "5,9")
    Path("a.bin").write_bytes(bytes(size))
    status, _, err = cli("check", "s", "--actual", "a.bin")
    assert (status, "expected 180 bytes" in err, reason in err) == (2, True, True)


@pytest.mark.parametrize(
    ("standard", "dtype", "golden", "count", "error", "figures", "met"),
    [
        ("opbase", "f4", 1, 100, 2**-12, [1, 2**-12], [True, True]),
        ("opbase", "f4", 1, 1, 2**-11, [0.99, 2**-11], [True, True]),
        ("opbase", "f4", 1, 2, 2**-11, [0.98, 2**-11], [False, True]),
        ("opbase", "f4", 1, 1, 2**-6, [0.99, 2**-6], [True, False]),
        ("opbase", "f2", 1, 1, 2**-4, [0.99, 2**-4], [True, True]),
        ("opbase", "f2", 1024, 1, 32, [0.99, 32], [True, True]),
        ("opbase", "f2", 1024, 1, 33, [0.99, 33], [True, False]),
        ("opbase", "bfloat16", 1, 100, 2**-6, [1, 2**-6], [True, True]),
        ("mere", "f2", 1, 10, 2**-7, [2**-7 / 10, 2**-7], [True, True]),
        ("mere", "f2", 1, 13, 2**-7, [2**-7 * 0.13, 2**-7], [False, True]),
        ("mere", "f2", 1, 1, 2**-6, [2**-6 / 100, 2**-6], [True, False]),
        ("mere", "f4", 0, 1, 1e-9, [1e-4, 1e-2], [True, False]),
        ("msopst", "f4", 0, 100, 0.009, [0, 0], [True, True]),
        ("msopst", "f4", 100, 100, 0.9, [0, 0], [True, True]),
        ("msopst", "f4", 1, 5, -0.05, [0.05, 0.05], [True, True]),
        ("msopst", "f4", 1, 6, -0.05, [0.06, 0.05], [False, True]),
        ("msopst", "f4", 1, 1, -0.11, [0.01, 0.11], [True, False]),
        ("msopst", "f4", 1, 1, np.inf, [0, 0, 1], [True, True, False]),
    ],
)
def test_the_standards_at_their_limits(standard, dtype, golden, count, error, figures, met):
    result = (golden + np.where(np.arange(100) < count, error, 0)).astype(dtype)
    found = measure(standard, result, np.full(100, golden, dtype))
    assert [figure.value for figure in found] == pytest.approx(figures, rel=1e-5)
    assert [figure.met for figure in found] == met


def test_a_standard_decides_and_what_it_overlooks_is_still_shown(cli, make, report):
    result = make("softmax_grad", "4,3000")
    result[1:3] = 0
    assert not report(result, "--standard", "mere")["standard"]["passed"]
    status, out, _ = cli("check", "s", "--actual", "a.bin", "--standard", "msopst")
    assert (status, out.splitlines()[0]) == (0, "PASS softmax_grad: meets msopst")
    assert "  msopst    share that is wrong 0, must be at most 0.05\n" in out
    assert "  our rule  2 of 12000 elements wrong" in out


def test_the_plot_shows_one_wrong_element_among_a_million(make, report):
    needs("matplotlib")
    from matplotlib import colors, image

    def purple_pixels():
        pixels = image.imread("errors.png")[:-60, :, :3]  # above the legend
        return np.argwhere((np.abs(pixels - colors.to_rgb("#8e24aa")) < 0.01).all(-1))

    result, centres = make("scatter_mean_div", "1000,1000", "float16"), []
    for position in (0, -1):
        spoiled = result.copy()
        spoiled[position] = np.nan
        report(spoiled, "--plot", "errors.png")
        centres.append(purple_pixels().mean(0))
    assert (centres[1] - centres[0] > 300).all()


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("non_finite_check", "4,0"),
        ("mx_matmul", "9,9,40"),
        ("mhc_post", "0,4,4"),
        ("mhc_post", "2,4,4"),
    ],
)
def test_every_kind_of_result_can_be_drawn(make, report, op, shape):
    needs("matplotlib")
    golden = make(op, shape)
    report(np.float32([1]) if golden is None else golden[::-1], "--plot", "errors.pdf")
    assert Path("errors.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sample_json_as_editors_save_it(cli, make, encoding):
    make("mhc_post", "3,4,10", "float16")
    fields = json.loads(Path("s/sample.json").read_text())
    assert fields == {"op": "mhc_post", "shape": [3, 4, 10], "dtype": "float16", "seed": 0}
    text = json.dumps(fields | {"note": "尾块"}, indent=2, ensure_ascii=False)
    Path("s/sample.json").write_text(text, encoding, newline="\r\n")
    assert cli("check", "s")[0] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "expected an object"),
        ('{"op": ["softmax_grad"]}', '"op" must be one of softmax_grad_front'),
        ('{"op": "softmax_grad", "shape": "2,3"}', '"shape" must be a list of whole numbers'),
        ('{"op": "softmax_grad", "shape": [2, true]}', "got [2, true]"),
        ('{"op": "softmax_grad", "shape": [2, 3], "dtype": "half"}', '"dtype" must be one of'),
        ('{"op": "softmax_grad", "shape": [6], "dtype": "float32"}', "must be ROWS,COLS, got [6]"),
    ],
    ids=range(8),
)
def test_a_damaged_sample_json_is_named(cli, make, text, message):
    make("softmax_grad", "2,3")
    Path("s/sample.json").write_text(text)
    status, _, err = cli("check", "s")
    assert (status, "s/sample.json: " in err, message in err) == (2, True, True)
    assert cli("check", "softmax_grad", "s", "--shape", "2,3", "--dtype", "float32")[0] == 0


def test_a_closed_pipe_is_not_taken_for_a_mismatch(make):
    make("softmax_grad", "2,3")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        command = [sys.executable, "-m", "tilewright", "check", "s"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_save_keeps_a_mode_and_refuses_a_protected_file(cli, make):
    golden, saved = make("scatter_mean_div", "2,3"), Path("saved")
    for mode, status, size in [(0o400, 2, 4), (0o600, 0, golden.nbytes)]:
        saved.unlink(missing_ok=True)
        saved.write_text("mine")
        saved.chmod(mode)
        assert cli("check", "s", "--save", saved)[0] == status
        assert (saved.stat().st_mode & 0o777, saved.stat().st_size) == (mode, size)


def test_save_to_standard_output_adds_only_the_result_to_a_log(cli, make):
    make("softmax_grad", "2,3")
    cli("check", "s", "--save", "ours.bin")
    Path("log").write_bytes(b"earlier\n")
    with Path("log").open("ab") as log:
        command = [sys.executable, "-m", "tilewright", "check", "s", "--save", "/dev/stdout"]
        done = subprocess.run(command, stdout=log, stderr=subprocess.PIPE)
    assert Path("log").read_bytes() == b"earlier\n" + Path("ours.bin").read_bytes()
    assert done.stderr.startswith(b"PASS")
