"""`tilewright info`: shows the CPU, the GPUs and the build that tilewright is using."""

import argparse
import platform
from typing import Any

from tilewright import __version__, _core
from tilewright.cli.command import print_json

SUMMARY = "show the instruction set, threads, GPUs and build"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments of its own."""


def _print_gpu(gpu: dict[str, Any]) -> None:
    print(f"{'cuda:' + str(gpu['index']):17}{gpu['name']}, compute capability {gpu['capability']}")
    print(f"  memory         {gpu['memory'] / 2**30:.1f} GiB")
    print(f"  workers        {gpu['multiprocessors']} multiprocessors")
    print(f"  fast memory    {gpu['shared_memory']} bytes a block")
    print(f"  kernels        {gpu['tier']} (this GPU runs {', '.join(gpu['tiers'])})")


def run(args: argparse.Namespace) -> int:
    info = {"version": __version__, **_core.machine_info(), "python": platform.python_version()}
    cuda = _core.gpu_info()
    reason = cuda["reason"]
    if args.json:
        print_json(info | {"cuda": cuda["toolkit"], "gpus": cuda["gpus"], "no_gpu_reason": reason})
        return 0
    print(f"tilewright {__version__}")
    print(f"instruction set  {info['isa']} (this CPU has {', '.join(info['supported_isas'])})")
    print(f"threads          {info['threads']}")
    print(f"fast memory      {info['fast_memory']} bytes a thread")
    for gpu in cuda["gpus"]:
        _print_gpu(gpu)
    if reason:
        print(f"GPUs             none: {reason}")
    toolkit = f"CUDA {cuda['toolkit']}" if cuda["toolkit"] else "no CUDA"
    print(f"build            {info['compiler']}, {toolkit}, Python {info['python']}")
    return 0
