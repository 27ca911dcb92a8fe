import argparse
import platform

from tilewright import __version__, _core
from tilewright.cli.command import print_json

SUMMARY = "show the instruction set, threads, GPUs and build"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> int:
    info = {"version": __version__, **_core.machine_info(), "python": platform.python_version()}
    if args.json:
        print_json(info | {"gpus": []})
        return 0
    print(f"tilewright {__version__}")
    print(f"instruction set  {info['isa']} (this CPU has {', '.join(info['supported_isas'])})")
    print(f"threads          {info['threads']}")
    print(f"fast memory      {info['fast_memory']} bytes a thread")
    print("GPUs             none: this build has no GPU back end")
    print(f"build            {info['compiler']}, Python {info['python']}")
    return 0
