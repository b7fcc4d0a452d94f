"""Parses the command line. Each command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from mnnjax._cli.generate import keep_compiled_steps
from mnnjax._cli.output import installed_version

_COMMANDS = ("compare", "compress", "devices", "generate", "inspect", "tune")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mnnjax", description="Compressed layers for JAX, on OpenCL kernels."
    )
    parser.add_argument("--version", action="version", version=f"mnnjax {installed_version('mnnjax')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"mnnjax._cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if argv is None and args.command == "generate":
        # These shorten the wait for the first token. They change the whole process, so a caller from
        # Python, who passes `argv`, does not get them.
        gc.freeze()
        keep_compiled_steps()
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        return 141
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        print(f"mnnjax {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
