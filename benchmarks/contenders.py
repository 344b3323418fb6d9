"""Contenders, each in a process of its own that runs only while it is being timed."""

import json
import math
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
from workloads import WARM_UP_TOKENS, Workload

from oploom.errors import OploomError

LLAMA_CONTEXT_STEP = 256  # llama.cpp pads the context of each sequence to this.


class Contender(Protocol):
    def seconds(self, workload: Workload, repeats: int) -> list[float]:
        """Warm up briefly, then time each of `repeats` runs."""


class LlamaBench:
    """The `llama-bench` program of llama.cpp or a fork; `command` is its path and any flags."""

    def __init__(self, command: str, gguf: Path, threads: int) -> None:
        self._command = [*llama_command(command, gguf, threads), "-o", "json"]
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
        results = json.loads(_run_program(command).stdout)
        if len(results) != 2:
            raise OploomError(f"{shlex.join(command)} ran several tests; give each flag one value.")
        return [nanoseconds / 1e9 for nanoseconds in results[1]["samples_ns"]]


class LlamaBatchedBench:
    """The `llama-batched-bench` program of llama.cpp or a fork."""

    def __init__(self, command: str, gguf: Path, threads: int) -> None:
        self._command = llama_command(command, gguf, threads)

    def seconds(self, workload: Workload, repeats: int) -> list[float]:
        prompt, steps, streams = workload.untimed_prompt_tokens, workload.tokens, workload.streams
        command = [*self._command, "-c", str(llama_context(streams, prompt + steps))]
        command += ["-npp", str(prompt), "-ntg", str(steps)]
        command += ["-npl", ",".join([str(streams)] * repeats)]
        done = _run_program(command)
        # Forks differ in which stream has the table.
        lines = (done.stdout + done.stderr).splitlines()
        table = [[cell.strip() for cell in line.split("|")] for line in lines if line[:1] == "|"]
        if len(table) != 2 + repeats:
            raise OploomError(f"{shlex.join(command)} did not print {repeats} result(s).")
        return [float(row[table[0].index("T_TG s")]) for row in table[2:]]


def llama_command(command: str, gguf: Path, threads: int) -> list[str]:
    return [*shlex.split(command), "-m", str(gguf), "-t", str(threads)]


def llama_context(streams: int, tokens_each: int) -> int:
    return streams * math.ceil(tokens_each / LLAMA_CONTEXT_STEP) * LLAMA_CONTEXT_STEP


def _run_program(command: list[str]) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OploomError(f"{shlex.join(command)} failed:\n{done.stderr[-2000:]}")
    return done


class EngineProcess:
    """An engine that stays loaded between turns, but suspended so that it cannot spin."""

    def __init__(self, load: Callable[[], object]) -> None:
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


_engine: object  # Set only in an EngineProcess's child.


def _load(load: Callable[[], object]) -> None:
    global _engine
    os.dup2(2, 1)  # Standard output is for the report, and native libraries print there.
    _engine = load()


def _call(method: str, *arguments: object) -> Any:
    return getattr(_engine, method)(*arguments)
