import os
from pathlib import Path

import hypothesis
import pytest

import tilewright as tw
from backends import Backend
from tilewright import _core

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


@pytest.fixture(params=["numpy", "cpu"])
def kind(request):
    """Each kind of tensor, on the default instruction set."""
    return Backend(request.param)


@pytest.fixture(params=[f"numpy-{isa}" for isa in _MACHINE["supported_isas"]] + ["cpu"])
def backend(request):
    """Each set of kernels."""
    name, _, isa = request.param.partition("-")
    _core.use_isa(isa or _MACHINE["isa"])
    yield Backend(name)
    _core.use_isa(_MACHINE["isa"])
    tw.set_num_threads(0)


@pytest.fixture
def samples():
    """Folders written by the CANN samples' own generators."""
    if not os.environ.get("TILEWRIGHT_SAMPLES"):
        pytest.skip("TILEWRIGHT_SAMPLES is not set")
    return Path(os.environ["TILEWRIGHT_SAMPLES"])
