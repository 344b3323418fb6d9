"""The `oploom` command.

Each command imports the runtime only when it runs, so that help and usage errors are quick.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from oploom.cli import batch, bench, cache, eval, inspect, quantize, run, serve, terminal
from oploom.errors import OploomError

_COMMANDS = {
    "run": run,
    "serve": serve,
    "batch": batch,
    "bench": bench,
    "quantize": quantize,
    "eval": eval,
    "inspect": inspect,
    "cache": cache,
}

_FAILED, _MISUSED = 1, 2
# What a shell reports for a program that SIGINT or SIGPIPE ended.
_INTERRUPTED, _READER_GONE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    terminal.prepare()
    arguments = _build_parser().parse_args(argv)
    try:
        _COMMANDS[arguments.command].execute(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _READER_GONE
    except (OploomError, OSError) as error:
        terminal.error(str(error))
        return _FAILED
    except MemoryError:
        terminal.error("Out of memory. Close other programs, or try a smaller model or --context.")
        return _FAILED
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.error(f"{message}. See `{self.prog} --help`.")
        sys.exit(_MISUSED)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="oploom", description="Run language models, fast.", allow_abbrev=False)
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        command.add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser
