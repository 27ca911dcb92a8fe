"""The `tilewright` command: its reports, its exit statuses and the sample folders that it uses."""

import json
import re
import shutil

import numpy as np
import pytest

import formulas
from backends import BF16

SHAPES = {
    "softmax_grad_front": "41,72",
    "softmax_grad": "41,72",
    "mhc_post": "3,4,50",
    "scatter_mean_div": "9,33",
    "scatter_mean": "50,20,7",
    "mx_matmul": "7,10,77",
}
PLANNED = SHAPES | {"non_finite_check": "90,0,1025", "mx_quantize": "2,999", "mx_dequantize": "2,9"}


@pytest.fixture(params=SHAPES)
def sample(request, cli, tmp_path):
    """The arguments that name a generated folder, and its golden file."""
    arguments = [request.param, tmp_path / "a [b] :c:", "--shape", SHAPES[request.param]]
    assert cli("generate", *arguments, "--dtype", "float32")[0] == 0
    (golden,) = [path for path in tmp_path.rglob("*.bin") if path.parent.name != "input"]
    return [*arguments, "--dtype", "float32"], golden


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def change(path, position, value):
    values = np.fromfile(path, np.float32)
    values[position] = value(values[position])
    values.tofile(path)


def test_check_passes_and_writes_nothing(cli, device, sample, tmp_path):
    before = contents(tmp_path)
    status, out, err = cli("check", *sample[0], *device.options)
    assert (status, err) == (0, "")
    assert re.match(r"PASS \w+: 0 of \d+ elements wrong", out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("value", [lambda v: 2 * abs(v) + 1, lambda v: np.nan, lambda v: np.inf])
def test_one_changed_golden_value_fails_and_is_located(cli, sample, value):
    arguments, golden = sample
    change(golden, 5, value)
    status, out, _ = cli("check", *arguments)
    assert status == 1
    assert re.search(r": 1 of \d+ elements wrong; the worst is at \[(0, )+5\]", out)
    report = json.loads(cli("check", *arguments, "--json")[1], parse_constant=pytest.fail)
    assert (report["passed"], report["wrong"], report["worst"]["position"][-1]) == (False, 1, 5)


def test_saved_result_can_be_judged_as_another_devices(cli, device, sample, tmp_path):
    arguments, golden = sample
    saved = tmp_path / "new" / "output_z.bin"
    assert cli("check", *arguments, *device.options, "--save", saved)[0] == 0
    assert cli("check", *arguments, "--actual", saved)[0] == 0
    change(saved, -1, lambda v: np.nan)
    assert cli("check", *arguments, "--actual", saved)[0] == 1
    before = contents(tmp_path)
    assert cli("check", *arguments, "--save", golden)[0] == 2
    assert cli("check", *arguments, "--save", saved, "--actual", saved)[0] == 2
    assert contents(tmp_path) == before


def test_a_missing_short_or_long_file_is_named_with_both_sizes(cli, sample, tmp_path):
    for path in list(tmp_path.rglob("*.bin")):
        original = path.read_bytes()
        size = len(original)
        for damaged in (None, original[:-1], original + b"\0"):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            status, out, err = cli("check", *sample[0])
            if path.name == "workspace.bin":
                assert status == 0
                continue
            found = "but the file is missing" if damaged is None else f"got {len(damaged)} bytes"
            assert (status, out) == (2, "")
            assert re.fullmatch(
                f".*{re.escape(str(path))}: expected {size} bytes .*, {found}\n", err
            )
        path.write_bytes(original)


def test_generate_is_seeded_and_overwrites_only_when_forced(cli, sample, tmp_path):
    before = contents(tmp_path)
    assert cli("generate", *sample[0], "--seed", 1)[0] == 2
    assert cli("generate", *sample[0], "--force")[0] == 0
    assert contents(tmp_path) == before
    assert cli("generate", *sample[0], "--seed", 1, "--force")[0] == 0
    assert contents(tmp_path) != before


def test_golden_values_follow_the_formulas(cli, tmp_path):
    def load(op, name, shape, dtype=np.float32):
        return np.fromfile(tmp_path / op / f"{name}.bin", dtype).reshape(shape)

    for op, shape in SHAPES.items():
        cli("generate", op, tmp_path / op, "--shape", shape)

    dy, y = (load("softmax_grad", f"input/input_{name}", (41, 72)) for name in "xy")
    streams = [
        ("x", (3, 4, 50), BF16),
        ("h_res", (3, 4, 4)),
        ("h_out", (3, 50), BF16),
        ("h_post", (3, 4)),
    ]
    a, b = (
        formulas.mx_dequantize(
            load("mx_matmul", f"input/{data}", (rows, -1), np.uint8),
            load("mx_matmul", f"input/{data[0]}_scale", (rows, 4), np.uint8),
            format,
            77,
        )
        for data, rows, format in [("a_8", 7, "e4m3"), ("b_4", 10, "e2m1")]
    )
    want = {
        "softmax_grad_front": np.repeat(formulas.softmax_grad_front(dy, y)[0], 8),
        "softmax_grad": formulas.softmax_grad(dy, y)[0],
        "mhc_post": formulas.mhc_post(*(load("mhc_post", f"input/{n}", *r) for n, *r in streams))[
            0
        ],
        "scatter_mean_div": formulas.scatter_mean_div(
            load("scatter_mean_div", "input/src", (9, 33)),
            load("scatter_mean_div", "input/count", 9),
        )[0],
        "scatter_mean": formulas.scatter_mean(
            load("scatter_mean", "input/src", (50, 20)),
            load("scatter_mean", "input/index", 50, np.int32),
            0,
            np.zeros((7, 20)),
        )[0],
        "mx_matmul": a @ b.T,
    }
    for op, values in want.items():
        name = "golden/expected_data" if op == "mx_matmul" else "output/golden"
        dtype = BF16 if op == "mhc_post" else np.float32
        golden = load(op, name, values.shape, dtype)
        np.testing.assert_allclose(golden.astype("d"), values.astype(dtype).astype("d"), rtol=2e-7)


def test_mx_matmul_pads_a_single_row_and_reads_a_bias(cli, tmp_path):
    arguments = ["mx_matmul", tmp_path, "--shape", "1,6,100"]
    cli("generate", *arguments)
    assert (tmp_path / "input/a_8.bin").stat().st_size == 128
    assert cli("check", *arguments, "--save", tmp_path / "input/bias.bin")[0] == 2
    np.full(6, 3, np.float32).tofile(tmp_path / "input/bias.bin")
    assert cli("check", *arguments)[0] == 1
    change(tmp_path / "golden/expected_data.bin", slice(None), lambda v: v + 3)
    assert cli("check", *arguments)[0] == 0
    cli("generate", *arguments, "--force")
    assert cli("check", *arguments)[0] == 0


def test_a_bad_index_is_named_with_its_file(cli, device, tmp_path):
    arguments, path = ["scatter_mean", tmp_path, "--shape", "50,20,7"], tmp_path / "input/index.bin"
    cli("generate", *arguments)
    np.where(np.arange(50) == 31, 7, 0).astype(np.int32).tofile(path)
    message = f"tilewright check: {path}: scatter_mean: index[31] must be in [0, 7), got 7\n"
    assert cli("check", *arguments, *device.options) == (2, "", message)


def test_non_finite_check_reports_the_flag(cli, device, tmp_path):
    cli("generate", "non_finite_check", tmp_path, "--shape", ",".join(["5"] * 11 + ["0"]))
    arguments = ["non_finite_check", tmp_path, *device.options]
    assert cli("check", *arguments)[0] == 0
    change(tmp_path / "input_t10.bin", 3, lambda v: np.nan)
    status, out, _ = cli("check", *arguments)
    assert (status, out) == (
        1,
        "FAIL non_finite_check: flag 1.0: input_t10.bin has 1 non-finite, the first at [3]: nan\n",
    )
    for flag, verdict in [(1, 0), (0, 1)]:
        np.float32(flag).tofile(tmp_path / "flag.bin")
        assert cli("check", *arguments, "--actual", tmp_path / "flag.bin")[0] == verdict

    assert (
        "input_t1.bin: expected 24 bytes" in cli("check", *arguments, "--shape", "5" + ",6" * 11)[2]
    )
    assert "--shape has no length for it" in cli("check", *arguments, "--shape", "5")[2]
    (tmp_path / "input_t4.bin").write_bytes(b"abc")
    assert (
        "input_t4.bin: expected a multiple of 4 bytes (float32), got 3"
        in cli("check", *arguments)[2]
    )
    (tmp_path / "input_t4.bin").unlink()
    assert cli("check", *arguments)[0] == 2


@pytest.mark.parametrize("op", SHAPES)
def test_empty_and_16_bit_samples(cli, device, tmp_path, op):
    dtype = [] if op == "mx_matmul" else ["--dtype", "float16"]
    for shape in (
        SHAPES[op],
        re.sub(r"^\d+", "0", SHAPES[op]),
        re.sub(r",\d+", ",0", SHAPES[op], count=1),
    ):
        assert cli("generate", op, tmp_path, "--shape", shape, *dtype, "--force")[0] == 0
        assert cli("check", op, tmp_path, "--shape", shape, *dtype, *device.options)[0] == 0


def test_upstream_samples(cli, device, samples, tmp_path):
    folders = [path for path in samples.glob("*/*") if path.is_dir()]
    assert folders
    for folder in folders:
        op = folder.parent.name
        if op == "non_finite_check":
            dtype = folder.name.partition("_")[0].replace("f", "float")
            status, _, _ = cli("check", op, folder, "--dtype", dtype, *device.options)
            assert status == (dtype != "bfloat16")
            continue
        options = ["--shape", ",".join(re.findall(r"\d+", folder.name)), *device.options]
        assert cli("check", op, folder, *options)[0] == 0
        copy = shutil.copytree(folder, tmp_path / folder.name, copy_function=shutil.copyfile)
        (golden,) = [path for path in copy.glob("*/*.bin") if path.parent.name != "input"]
        change(golden, -1, lambda v: v + 0.02 * max(1, abs(v)))
        assert cli("check", op, copy, *options)[0] == 1


def test_plan_of_the_upstream_sample(cli):
    arguments = ["plan", "softmax_grad_front", "--shape", "960,960", "--workers", 40]
    lines = cli(*arguments)[1].splitlines()
    assert lines[0] == "softmax_grad_front: 960 rows over 40 workers, 24 rows a worker"
    assert lines[3:] == ["workers 0 to 39: 24 rows each, 0 to 959, in steps of 16 and 8"]


def test_a_plan_folds_only_workers_that_are_alike(cli):
    arguments = ["plan", "softmax_grad", "--shape", "1001,64", "--workers", 40]
    assert cli(*arguments, "--fast-memory", "192K")[1].splitlines()[3:] == [
        "worker 0: 26 rows, 0 to 25, in one step",
        "workers 1 to 39: 25 rows each, 26 to 1000, in one step",
    ]


@pytest.mark.parametrize(
    ("text", "size"),
    [("192K", 196608), ("192kb", 196608), ("192 KiB", 196608), ("1.5M", 3 << 19), ("1_000", 1000)],
)
def test_sizes_take_binary_suffixes(cli, text, size):
    out = cli("plan", "softmax_grad", "--shape", "9,9", "--fast-memory", text, "--json")[1]
    assert json.loads(out)["fast_memory"] == size


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_plan_says_which_calls_it_is_for(cli, target):
    arguments = ["plan", "mx_matmul", "--shape", "16,64,64", "--device", target]
    assumes = json.loads(cli(*arguments, "--json")[1])["assumes"]
    assert 'e4m3 x e2m1 and precision="exact"' in assumes
    assert ("fewer workers" in assumes) == (target == "cpu")
    assert cli(*arguments)[1].splitlines()[1] == f"assumes: {assumes}"


@pytest.mark.parametrize(("op", "shape"), PLANNED.items())
def test_every_plan_prints(cli, op, shape):
    arguments = ["plan", op, "--shape", shape, "--workers", 5, "--fast-memory", 20000]
    plan = json.loads(cli(*arguments, "--json")[1])
    assert sum(share["count"] for share in plan["shares"]) == plan["units"] > 0
    assert 0 < plan["tile_bytes"] <= 20000
    runs = re.findall(r"^workers? (\d+)(?: to (\d+))?:", cli(*arguments)[1], re.M)
    listed = [n for first, last in runs for n in range(int(first), int(last or first) + 1)]
    assert listed == list(range(plan["workers"]))


@pytest.mark.sees_gpu
@pytest.mark.parametrize(("op", "shape"), PLANNED.items())
def test_every_cuda_plan_prints_with_or_without_a_gpu(cli, op, shape):
    arguments = ["plan", op, "--shape", shape, "--device", "cuda"]
    plan = json.loads(cli(*arguments, "--json")[1])
    status, out, _ = cli(*arguments)
    assert (status, plan["op"], plan["gpu"] in out) == (0, op, True)
    assert plan["launches"]
    for launch in plan["launches"]:
        assert launch["kernel"] in out


def test_a_cuda_plan_is_for_the_gpu_that_the_options_describe(cli):
    options = ["--device", "cuda", "--workers", 57, "--fast-memory", 101376, "--json"]
    plan = json.loads(cli("plan", "mx_matmul", "--shape", "512,4096,4096", *options)[1])
    assert re.search(r"\b57\b.*\b101376\b", plan["gpu"])
    assert max(launch["shared_bytes"] for launch in plan["launches"]) <= 101376


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan softmax_grad --shape 9,9 --workers 0", "--workers: must be a whole number from 1"),
        ("plan softmax_grad --shape 9,9 --fast-memory 8", "must hold one tile of 116 bytes, got 8"),
        ("plan softmax_grad --shape 9,9 --fast-memory 0.1K", "must be whole bytes"),
        ("plan softmax_grad --shape 9,9 --fast-memory 9Q", "such as 196608, 192K"),
        ("plan softmax_grad --shape 9x9", "must be sizes with commas between"),
        ("plan softmax_grad --shape 9,9,9", "--shape must be ROWS,COLS, got 9,9,9"),
        ("plan mx_matmul --shape 99999999,99999999,99999999", "less than 2^56"),
        ("plan mx_matmul --shape 1,1,1 --dtype float16", "got --dtype float16"),
        ("plan softmax --shape 9,9", "invalid choice: 'softmax'"),
        ("plan mhc_pre --shape 9,4,9", "mhc_pre exists in Python, but this command covers only"),
        ("check mx_quantize nowhere", "mx_quantize exists in Python, but this command covers only"),
        ("demo --device gpu", "--device: must be cpu, cuda or cuda:N, got 'gpu'"),
        ("demo --device cuda:-1", "--device: must be cpu, cuda or cuda:N"),
        ("bench calls --device cuda", "one of softmax, finite, mhc, scatter, graph, mx, experts"),
        ("check mhc_post nowhere", "--shape must be T,n,D, got none"),
        ("check mhc_post", "DIR must follow mhc_post"),
        ("check nowhere", "nowhere: no such folder"),
        ("check nowhere --plot x.jpg", "--plot must end in .png, .svg or .pdf"),
        ("generate mhc_post nowhere --shape 1,1,1 --plant x=nan", "must be INPUT:INDEX=VALUE"),
        ("generate mhc_post nowhere --shape 1,1,1 --plant y:0=nan", "the inputs are x, h_res"),
        ("generate mhc_post nowhere --shape 1,1,1 --plant x:0,1,0=nan", "x has shape [1, 1, 1]"),
        ("generate scatter_mean nowhere --shape 1,1,1 --plant index:0=nan", "holds integers"),
        ("generate mx_matmul nowhere --shape 1,1,1 --plant a:0,0=inf", "allow only nan"),
        ("verify mhc_post --run true", "--run must have {}"),
        ("verify mhc_post --run '{}", "cannot be split"),
        ("verify mhc_post --run {} --timeout nan", "must be seconds"),
        ("verify mhc_post --run {} --shape _,4", "--shape must be T,n,D, got _,4"),
        ("verify softmax_grad --run {} --fast-memory 192", "fast memory must hold one tile"),
        ("verify mx_matmul --run {} --dtype float16", "got --dtype float16"),
        ("verify non_finite_check --run {} --shape 4", "takes no --shape"),
        ("check non_finite_check nowhere", "nowhere"),
        ("generate softmax_grad nowhere --shape 99999999,99999999", "not enough memory"),
        ("generate softmax_grad /dev/null/x --shape 1,1", "cannot be written"),
    ],
)
def test_bad_usage_exits_2(cli, arguments, message):
    status, out, err = cli(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err


def test_demo_as_json(cli, device):
    status, out, _ = cli("demo", "--json", *device.options)
    report = json.loads(out)
    assert (status, report["machine"]["gpu"] is not None) == (0, device.is_gpu)
    assert [row["passed"] for row in report["operators"]] == [True] * 7
