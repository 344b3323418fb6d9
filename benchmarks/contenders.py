"""Contenders, each in a process of its own that runs only while it is being timed."""

import json
import multiprocessing
import os
import shlex
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import psutil
from engines import Engine
from workloads import WARM_UP_TOKENS, Workload

from oploom.errors import OploomError


class Contender(Protocol):
    def seconds(self, workload: Workload, repeats: int) -> list[float]:
        """Warm up briefly, then time each of `repeats` runs."""


class LlamaBench:
    """The `llama-bench` program of llama.cpp or a fork; `command` is its path and any flags."""

    def __init__(self, command: str, gguf: Path, threads: int) -> None:
        self._command = [*shlex.split(command), "-m", str(gguf), "-t", str(threads), "-o", "json"]
        # llama.cpp warms up with the whole prompt, which doubles the time of a long one.
        usage = subprocess.run([*self._command, "--help"], capture_output=True, text=True).stdout
        if "--no-warmup" in usage:
            self._command.append("--no-warmup")

    def seconds(self, workload: Workload, repeats: int) -> list[float]:
        # Tests run in order on one loaded model, so a short first one is the warm-up.
        if workload.kind == "prefill":
            tests = ["-p", f"{WARM_UP_TOKENS},{workload.tokens}", "-n", "0"]
        else:
            tests = ["-p", str(WARM_UP_TOKENS), "-n", str(workload.tokens)]
        command = [*self._command, *tests, "-r", str(repeats)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise OploomError(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
        results = json.loads(done.stdout)
        if len(results) != 2:
            raise OploomError(f"{shlex.join(command)} ran several tests; give each flag one value.")
        return [nanoseconds / 1e9 for nanoseconds in results[1]["samples_ns"]]


class EngineProcess:
    """An engine that stays loaded between turns, but suspended so that it cannot spin."""

    def __init__(self, load: Callable[[], Engine]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(os.getpid).result())
        try:
            self._run(_load, load)
        except BaseException:
            self.close()
            raise

    def seconds(self, workload: Workload, repeats: int) -> list[float]:
        return list(self.call("seconds", workload, repeats))

    def call(self, method: str, *arguments: object) -> Any:
        return self._run(_call, method, *arguments)

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._pool.shutdown()

    def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        self._process.resume()
        result = self._pool.submit(function, *arguments).result()
        self._process.suspend()
        return result


_engine: Engine  # Set only in an EngineProcess's child.


def _load(load: Callable[[], Engine]) -> None:
    global _engine
    os.dup2(2, 1)  # Standard output is for the report, and native libraries print there.
    _engine = load()


def _call(method: str, *arguments: object) -> Any:
    return getattr(_engine, method)(*arguments)
