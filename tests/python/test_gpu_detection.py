"""What is said about a GPU that is there, missing or failing. None of this needs one."""

import json
import sys

import pytest
import torch

import tilewright as tw
from processes import run_python
from tilewright import _core

CARD = {
    "index": 0,
    "name": "Some Card",
    "capability": "9.0",
    "multiprocessors": 132,
    "memory": 80 * 2**30,
    "shared_memory": 232448,
    "tier": "hopper",
    "tiers": ["portable", "hopper"],
}
COMMANDS = ["demo", "bench mx", "check mhc_post nowhere --shape 1,1,1"]


@pytest.fixture
def pretend(monkeypatch):
    def set_gpu_info(reason=None, gpus=()):
        info = {"toolkit": "13.0", "reason": reason, "gpus": list(gpus)}
        monkeypatch.setattr(_core, "gpu_info", lambda: info)

    return set_gpu_info


@pytest.mark.sees_gpu
def test_info_lists_this_machines_gpus_or_says_why_not(cli):
    info, text = json.loads(cli("info", "--json")[1]), cli("info")[1]
    assert info["isa"] in info["supported_isas"]
    assert bool(info["gpus"]) != bool(info["no_gpu_reason"])
    assert (f"GPUs             none: {info['no_gpu_reason']}\n" in text) == (not info["gpus"])
    for gpu in info["gpus"]:
        properties = torch.cuda.get_device_properties(gpu["index"])
        assert gpu.keys() == CARD.keys()
        assert gpu["name"] == properties.name
        assert gpu["multiprocessors"] == properties.multi_processor_count
        assert ("hopper" in gpu["tiers"]) == ((properties.major, properties.minor) == (9, 0))


@pytest.mark.sees_gpu
@pytest.mark.parametrize("named", ["", "portable"])
def test_plans_take_the_fastest_tier_unless_one_is_named(named):
    """Without a GPU, they are for an H100."""
    arguments = ["plan", "mx_matmul", "--shape", "512,4096,4096", "--device", "cuda", "--json"]
    code = f"from tilewright.cli import main; main({arguments})"
    plan = json.loads(run_python(code, TILEWRIGHT_CUDA_TIER=named).stdout)
    gpus = _core.gpu_info()["gpus"]
    tier = named or (gpus[0]["tiers"][-1] if gpus else "hopper")
    assert plan["gpu"].endswith(f" {tier} tier)")
    assert any("wgmma" in launch["kernel"] for launch in plan["launches"]) == (tier == "hopper")


def test_info_describes_each_gpu_and_the_toolkit(cli, pretend):
    pretend(gpus=[CARD, CARD | {"index": 1}])
    status, out, _ = cli("info")
    assert (status, "none" in out, ", CUDA 13.0, " in out) == (0, False, True)
    assert "cuda:1           Some Card, compute capability 9.0\n  memory         80.0 GiB\n" in out
    assert out.count("  kernels        hopper (this GPU runs portable, hopper)\n") == 2


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("machine", "device", "message"),
    [
        ({"reason": "no driver"}, "cuda", "needs a GPU: no driver"),
        ({"gpus": [CARD]}, "cuda:1", "names no GPU: this machine has cuda:0"),
    ],
)
def test_a_missing_gpu_is_refused(cli, pretend, command, machine, device, message):
    pretend(**machine)
    line = f"tilewright {command.split()[0]}: --device {device} {message}\n"
    assert cli(*command.split(), "--device", device) == (2, "", line)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_gpu_needs_a_pytorch_with_cuda(cli, pretend, monkeypatch, command):
    pretend(gpus=[CARD])
    monkeypatch.setattr(torch.version, "cuda", None)
    status, _, err = cli(*command.split(), "--device", "cuda")
    assert (status, "--device cuda needs a PyTorch with CUDA, got 2." in err) == (2, True)
    monkeypatch.setitem(sys.modules, "torch", None)
    status, _, err = cli(*command.split(), "--device", "cuda")
    assert (status, "--device cuda needs PyTorch: " in err) == (2, True)


def test_a_failing_gpu_is_one_line(cli, pretend, monkeypatch):
    def fail(index):
        raise RuntimeError("CUDA error: device busy\nFor debugging consider this and that")

    pretend(gpus=[CARD])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    assert cli("demo", "--device", "cuda") == (2, "", "tilewright demo: CUDA error: device busy\n")


def test_with_gpus_hidden_the_refusal_comes_before_pytorch_is_imported():
    code = (
        "import sys; from tilewright.cli import main\n"
        "print(main(['demo', '--device', 'cuda']), 'torch' in sys.modules)"
    )
    done = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert (done.stdout, done.stderr.count("\n")) == ("2 False\n", 1)
    assert done.stderr.startswith("tilewright demo: --device cuda needs a GPU: ")


def test_synchronize_has_nothing_to_raise_after_an_error_on_the_cpu():
    with pytest.raises(IndexError):
        tw.scatter_mean(torch.ones(1), torch.tensor([3]), dim_size=1)
    assert tw.synchronize() is None
