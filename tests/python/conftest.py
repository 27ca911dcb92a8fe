"""The fixtures and hooks that the tests share, such as those that choose a back end or a device."""

import os
from pathlib import Path

import hypothesis
import pytest
import torch

import gpu_groups
import tilewright as tw
from backends import GPUS, TIERS, Backend
from extras import SkippableModule
from tilewright import _core
from tilewright.cli import main

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_MACHINE = _core.machine_info()
_CUDA = [f"cuda-{tier}" for tier in TIERS]
_NO_GPU = pytest.mark.skip(reason="needs a GPU")


def pytest_addoption(parser):
    parser.addoption("--group", default="", help="run one of the groups in gpu_groups.py")


def pytest_ignore_collect(collection_path, config):
    return gpu_groups.has_none_of(config.option.group, collection_path) or None


def pytest_collection_modifyitems(config, items):
    if group := config.option.group:
        items[:] = [test for test in items if gpu_groups.group_of(test) == group]


def pytest_runtest_logfinish():
    gpu_groups.end_worker_if_its_gpu_is_lost()


def pytest_pycollect_makemodule(module_path, parent):
    return SkippableModule.from_parent(parent, path=module_path)


def _using(kernels):
    """`kernels` is "numpy", "numpy-ISA", "cpu" or "cuda-TIER"."""
    name, _, variant = kernels.partition("-")
    if name == "cuda":
        _core.use_tier(variant)
        yield Backend("cuda:0")
        _core.use_tier(GPUS[0]["tier"])
    else:
        _core.use_isa(variant or _MACHINE["isa"])
        yield Backend(name)
        _core.use_isa(_MACHINE["isa"])
    tw.set_num_threads(0)
    tw.synchronize()  # so that a late error is blamed on the test that caused it


@pytest.fixture(params=["numpy", "cpu", *_CUDA])
def kind(request):
    """Each kind of tensor, the CPU's on its default instruction set."""
    yield from _using(request.param)


@pytest.fixture(params=[*(f"numpy-{isa}" for isa in _MACHINE["supported_isas"]), "cpu", *_CUDA])
def backend(request):
    """Each set of kernels."""
    yield from _using(request.param)


@pytest.fixture(params=["numpy", *_CUDA])
def device(request):
    """The CPU once, and each tier of the GPU."""
    yield from _using(request.param)


@pytest.fixture
def on(device):
    """The device, with PyTorch's tensors."""
    torch.compiler.reset()
    return device if device.is_gpu else Backend("cpu")


@pytest.fixture(params=_CUDA or [pytest.param("cuda", marks=_NO_GPU)])
def gpu(request):
    yield from _using(request.param)


@pytest.fixture
def cli(capsys):
    """Runs a command, and returns its status, output and errors."""

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def samples():
    """Folders written by the CANN samples' own generators."""
    if not os.environ.get("TILEWRIGHT_SAMPLES"):
        pytest.skip("TILEWRIGHT_SAMPLES is not set")
    return Path(os.environ["TILEWRIGHT_SAMPLES"])
