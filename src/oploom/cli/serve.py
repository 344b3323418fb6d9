"""`oploom serve`: the HTTP server."""

import logging
import os
import re
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress

from oploom.cli import flags, terminal
from oploom.cli.run import DEFAULT_MODEL
from oploom.errors import OploomError
from oploom.server.settings import Settings

SUMMARY = "Serve a model to OpenAI and Anthropic clients, with a chat page."

_KEY_VARIABLE = "OPLOOM_API_KEY"
_OPEN_FILES = 10240  # The most that macOS grants, though it reports no limit.


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    model_help = f"{flags.MODEL_HELP} (default: {DEFAULT_MODEL})"
    add("model", metavar="MODEL", nargs="?", default=DEFAULT_MODEL, help=model_help)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 picks a free one (default: %(default)s)")
    add(
        "--max-queue",
        type=flags.at_least(1),
        default=Settings.max_queue,
        metavar="N",
        help="the most replies waiting or running (default: %(default)s)",
    )
    add(
        "--drain-seconds",
        type=flags.at_least(0),
        default=Settings.drain_seconds,
        metavar="N",
        help="how long requests may go on after SIGTERM (default: %(default)s)",
    )
    add("--no-metrics", action="store_true", help="keep no metrics, and serve no /metrics")

    access = parser.add_argument_group("access")
    key = access.add_mutually_exclusive_group().add_argument
    key("--api-key", metavar="KEY", help=f"what clients must send (default: ${_KEY_VARIABLE})")
    key("--no-api-key", action="store_true", help="serve without a key, even beyond loopback")
    for name, kind, metavar, text in (
        ("--allow-host", _host_name, "NAME", "a Host header to accept, such as a proxy's"),
        ("--allow-origin", _origin, "URL", "a site whose pages may call the server, or *"),
    ):
        access.add_argument(
            name,
            type=kind,
            action="append",
            default=[],
            metavar=metavar,
            help=f"{text}; repeatable",
        )
    flags.add_loading(parser)


def execute(arguments: Namespace) -> None:
    from oploom.api import load
    from oploom.server import addresses
    from oploom.server.serving import Server

    # Mistakes, and a port that is taken, are found before the load, which may be a long download.
    key = _api_key(arguments)
    address = addresses.resolve(arguments.host)
    is_private = addresses.is_loopback(address)
    if key is None and not is_private and not arguments.no_api_key:
        raise OploomError(
            f"Other machines can reach {arguments.host!r}, so the server needs a key. Give one "
            f"with --api-key or {_KEY_VARIABLE}, or waive it with --no-api-key."
        )
    hosts = arguments.allow_host
    checks_host = (is_private or hosts) and "*" not in hosts
    settings = Settings(
        api_key=key,
        hosts=[*hosts, arguments.host.lower()] if checks_host else None,
        origins=arguments.allow_origin,
        max_queue=arguments.max_queue,
        drain_seconds=arguments.drain_seconds,
        metrics=not arguments.no_metrics,
    )
    with addresses.listen(address, arguments.port) as listener:
        _prepare_process()
        terminal.notice(f"Loading {arguments.model}")
        with load(arguments.model, **flags.loading(arguments)) as model:
            server = Server(model, settings)
            terminal.notice(f"Serving {model.name} at {addresses.url(listener)}")
            server.run([listener])


def _api_key(arguments: Namespace) -> str | None:
    if arguments.no_api_key:
        return None
    key: str | None = arguments.api_key
    if key is None:
        key = os.environ.get(_KEY_VARIABLE)
    # An empty key is most often a variable that was never set, and must not open the server.
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise OploomError("The API key must be visible ASCII characters, and not empty.")
    return key


def _prepare_process() -> None:
    # uvicorn raises the signal again when it has drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _log_requests()
    # Each connection is an open file, and the usual limit is below the length of the queue.
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _log_requests() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name, level in (("oploom.server", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def _host_name(text: str) -> str:
    from oploom.server.addresses import split

    if not (name := text if text == "*" else split(text.lower())[0]):
        raise ArgumentTypeError(f"{text!r} is not a host's name, such as llm.example.com")
    return name


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
        raise ArgumentTypeError(f"{text!r} is not an origin, such as http://localhost:3000")
    return origin
