"""The `tilewright` command. Its modules are not an API."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence

from tilewright import __version__
from tilewright.cli import bench, check, compare, demo, generate, info, plan, quantize, scan, verify
from tilewright.cli.command import UsageError, printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilewright",
        description="Run, check and time tilewright's operators.",
        epilog="Exit status: 0 fine, 1 a mismatch or a finding, "
        "2 bad usage, an unreadable file, a command that cannot start, "
        "or a GPU that is missing or fails.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (demo, info, check, generate, verify, plan, bench, scan, quantize, compare):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="report as JSON")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names need not be valid text
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
        print(end="", flush=True)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        sys.stdout = io.StringIO()  # Python would otherwise flush the broken pipe at exit.
        return 128 + signal.SIGPIPE
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError:
        message = "not enough memory for this shape"
    except (UsageError, TypeError, ValueError, IndexError) as error:
        message = str(error)
    except RuntimeError as error:
        message = str(error).partition("\n")[0]  # PyTorch adds lines of advice to a GPU's errors
    else:
        return status
    print(f"tilewright {args.command}: {printable(message)}", file=sys.stderr)
    return 2
