"""`oploom batch`: the requests of an OpenAI batch file, offline."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from oploom.cli import flags, terminal
from oploom.engine.options import check_options
from oploom.errors import OploomError, RequestError

if TYPE_CHECKING:
    from oploom.batch import Job, Result, Tally

SUMMARY = "Answer the requests of an OpenAI batch file. Run it again to resume."

_FAILURES_SHOWN = 5
_LOG_SECONDS = 30


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("input", metavar="IN.jsonl", type=Path, help="a request on each line")
    output_help = "gets a result for each line; what it already has is kept"
    add("-o", "--output", metavar="OUT.jsonl", type=Path, required=True, help=output_help)
    flags.add_loading(parser)
    flags.add_sampling(parser)


def execute(arguments: Namespace) -> None:
    defaults = flags.sampling(arguments)
    if check_options(defaults).keys() & {"logprobs", "prompt_logprobs"}:
        raise RequestError("Each endpoint spells logprobs its own way. Ask for them in the lines.")
    from oploom.batch import open_job

    with open_job(arguments.input, arguments.output, arguments.model) as job:
        tally = job.tally
        if not tally.total:
            terminal.notice(f"{arguments.input} has no requests.")
        if tally.done:
            terminal.notice(f"{arguments.output} already has {_describe(tally)}.")
        if tally.done < tally.total:
            _finish(job, arguments, defaults)
    if tally.failed == tally.total > 0:
        raise RequestError(f"Every request failed. The reasons are in {arguments.output}.")


def _finish(job: Job, arguments: Namespace, defaults: flags.Settings) -> None:
    if sys.stderr.isatty():
        terminal.notice(f"Loading {arguments.model}")
    import asyncio

    from oploom.api import load
    from oploom.batch import ModelAnswerer

    with load(arguments.model, **flags.loading(arguments)) as model:
        answerer = ModelAnswerer(model, defaults)
        try:
            with _display(job.tally) as show:
                meter = _Meter(show)
                asyncio.run(job.run(answerer, meter.count))
        except (KeyboardInterrupt, OploomError):
            terminal.notice(f"Stopped with {_describe(job.tally)}. The same command resumes.")
            raise
        terminal.notice(f"Finished with {_describe(job.tally)}; {meter}.")


def _describe(tally: Tally) -> str:
    return f"{tally.done:,} of {tally.total:,} results ({tally.failed:,} failed)"


class _Meter:
    def __init__(self, show: Callable[[_Meter], None]) -> None:
        self._show = show
        self._started = perf_counter()
        self._tokens = self._failures = 0

    def count(self, result: Result) -> None:
        self._tokens += result.reply_tokens
        if result.error:
            self._failures += 1
            if self._failures <= _FAILURES_SHOWN:
                terminal.notice(result.error["message"])
        self._show(self)

    def __str__(self) -> str:
        seconds = perf_counter() - self._started
        return f"{self._tokens:,} tokens, {self._tokens / seconds:,.0f} tokens/s"


@contextmanager
def _display(tally: Tally) -> Iterator[Callable[[_Meter], None]]:
    """A bar on a terminal, and an occasional line in a log."""
    if not sys.stderr.isatty():
        logged = perf_counter()

        def log(meter: _Meter) -> None:
            nonlocal logged
            if perf_counter() - logged >= _LOG_SECONDS:
                logged = perf_counter()
                terminal.notice(f"{_describe(tally)}; {meter}")

        yield log
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), TimeRemainingColumn(), "{task.description}"
    # Replies end in bursts, so a short memory would make the estimate swing.
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=1,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(_describe(tally), total=tally.total, completed=tally.done)
        yield lambda meter: bar.update(task, advance=1, description=f"{_describe(tally)}; {meter}")
