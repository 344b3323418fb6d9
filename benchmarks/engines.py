"""The runtimes that have a Python API, behind one timing method."""

import os
import random
import time
from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path

from workloads import WARM_UP_TOKENS, Workload

from oploom.errors import OploomError

DECODE_PROMPT_TOKENS = 4
ORDINARY_IDS = range(32, 256)  # In every vocabulary; which ids they are does not affect speed.


class UnsupportedFileError(OploomError):
    """A peer cannot read the kind of weights in a file."""


class Engine(ABC):
    @abstractmethod
    def generate(self, prompt: list[int], new_tokens: int) -> int:
        """Continue greedily past any end of text, and return how many tokens were made."""

    def seconds(self, workload: Workload, repeats: int) -> list[float]:
        self._time(WARM_UP_TOKENS, 2)
        return [self._time_workload(workload) for _ in range(repeats)]

    def _time_workload(self, workload: Workload) -> float:
        if workload.kind == "prefill":
            return self._time(workload.tokens, 1)
        first_token = self._time(DECODE_PROMPT_TOKENS, 1)
        return self._time(DECODE_PROMPT_TOKENS, 1 + workload.tokens) - first_token

    def _time(self, prompt_tokens: int, new_tokens: int) -> float:
        prompt = random.choices(ORDINARY_IDS, k=prompt_tokens)  # Fresh, to miss prefix caches.
        start = time.perf_counter()
        made = self.generate(prompt, new_tokens)
        elapsed = time.perf_counter() - start
        if made != new_tokens:
            raise OploomError(f"{type(self).__name__} made {made} tokens, not {new_tokens}.")
        return elapsed


class Oploom(Engine):
    def __init__(self, model: str, quant: str, threads: int) -> None:
        import oploom

        self._model = oploom.load(model, quant=quant, device="cpu", threads=threads)
        self._threads = threads

    def generate(self, prompt: list[int], new_tokens: int) -> int:
        reply = self._model.generate(
            prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True, speculate=False
        )
        return reply.usage.completion_tokens

    def limits(self) -> dict[str, float]:
        """The machine's limits now, and the tokens/s that they allow this model."""
        from oploom.devices.cpu.limits import measure_limits

        limits, runner = measure_limits(self._threads), self._model.runner
        return asdict(limits) | {
            "prefill": limits.int8_gops * 1e9 / runner.linear_ops_per_token,
            "decode": limits.read_gb_per_s * 1e9 / runner.weight_bytes,
        }


class OpenVino(Engine):
    def __init__(self, gguf: Path, threads: int, properties: dict[str, str]) -> None:
        os.environ["CI"] = "true"  # OpenVINO sends no telemetry from CI jobs.
        try:
            from openvino_genai import LLMPipeline
        except ImportError:
            raise OploomError("--openvino needs the extra: pip install -e '.[bench]'") from None
        try:
            self._pipeline = LLMPipeline(gguf, "CPU", INFERENCE_NUM_THREADS=threads, **properties)
        except RuntimeError as error:
            if "Unsupported quantization type" in str(error):
                raise UnsupportedFileError(f"OpenVINO GenAI cannot read {gguf.name}.") from None
            raise OploomError(f"OpenVINO GenAI failed to load {gguf}: {error}") from None

    def generate(self, prompt: list[int], new_tokens: int) -> int:
        import numpy as np
        import openvino

        ids = openvino.Tensor(np.array([prompt], np.int64))
        reply = self._pipeline.generate(
            ids, max_new_tokens=new_tokens, do_sample=False, ignore_eos=True
        )
        return len(reply.tokens[0])
