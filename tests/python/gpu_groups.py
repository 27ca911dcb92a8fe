"""Puts every test into exactly one group. tools/gpu_run.sh runs each with `pytest --group=NAME`.

kernels-TIER    every family, on inputs that are small enough for compute-sanitizer
operators-TIER  the other tests that choose a tier
large-TIER      those of them that need gigabytes
layers          tests that use the GPU on its default tier
host            tests that need no GPU
"""

import os

import torch

KERNEL_FILES = {"test_cuda_kernels.py", "test_cuda_training.py"}


def group_of(test):
    parameters = test.callspec.params.values() if hasattr(test, "callspec") else []
    words = [value for value in parameters if isinstance(value, str)]
    tiers = [word.removeprefix("cuda-") for word in words if word.startswith("cuda-")]
    if not tiers:
        return "layers" if "cuda" in words or test.get_closest_marker("sees_gpu") else "host"
    if test.get_closest_marker("slow"):
        return f"large-{tiers[0]}"
    return f"{'kernels' if test.path.name in KERNEL_FILES else 'operators'}-{tiers[0]}"


def has_none_of(group, path):
    """Importing every test file takes many seconds, and far more under compute-sanitizer."""
    is_test_file = path.name.startswith("test_")
    return group.startswith("kernels-") and is_test_file and path.name not in KERNEL_FILES


def end_worker_if_its_gpu_is_lost():
    """A faulty kernel fails all later CUDA calls of its process. xdist then starts a new one."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
