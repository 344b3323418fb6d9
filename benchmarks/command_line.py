"""What the benchmark commands have in common."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from oploom.errors import OploomError
from oploom.host.resources import default_threads

QUANTS = ["int8", "int4", "stored", "none"]


def new_parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face repo id or a checkpoint folder")
    parser.add_argument("--quant", choices=QUANTS, default="int8", help="default: int8")
    add_threads(parser)


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=positive, default=default_threads(), help="for every contender"
    )


def add_program(parser: argparse.ArgumentParser, name: str) -> None:
    """A flag that names a peer's program."""
    parser.add_argument(
        f"--{name}",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "COMMAND"),
        help=f"a {name} binary and its flags, quoted together; may be repeated",
    )


def add_openvino(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--openvino",
        nargs="*",
        type=setting,
        action="append",
        default=[],
        metavar="PROPERTY=VALUE",
        help="time OpenVINO GenAI (the `bench` extra); may be repeated",
    )


def setting(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def openvino_label(properties: list[tuple[str, str]]) -> str:
    return ", ".join(["OpenVINO GenAI", *map("=".join, properties)])


def check_labels(parser: argparse.ArgumentParser, labels: list[str]) -> None:
    if len(set(labels)) < len(labels):
        parser.error("each contender needs a label of its own")


def check_peers(
    parser: argparse.ArgumentParser, ours: list[str], peers: list[str], gguf: Path | None
) -> None:
    check_labels(parser, ours + peers)
    if peers and not gguf:
        parser.error("the peers need a --gguf file")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above zero")
    return int(text)


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (OploomError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
