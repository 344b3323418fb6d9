"""The runtimes that have a Python API, behind one timing method."""

import math
import os
import random
import re
import time
from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workloads import WARM_UP_TOKENS, Workload

from oploom.errors import OploomError

PLAIN_DECODING = {"temperature": 0, "ignore_eos": True, "speculate": False}
OPENVINO_CACHE_GB = 2  # Left to itself, it grows its KV cache while it is being timed.
ORDINARY_IDS = range(32, 256)  # In every vocabulary; which ids they are does not affect speed.


class UnsupportedFileError(OploomError):
    """A peer cannot read the kind of weights in a file."""


def random_prompt(tokens: int) -> list[int]:
    """Fresh each time, to miss prefix caches."""
    return random.choices(ORDINARY_IDS, k=tokens)


def load_oploom(model: str, quant: str, threads: int, **more: Any) -> Any:
    import oploom

    return oploom.load(model, quant=quant, device="cpu", threads=threads, **more)


class Engine(ABC):
    @abstractmethod
    def generate(self, prompts: list[list[int]], new_tokens: int) -> int:
        """Continue all at once, greedily and past any end of text. Returns the tokens made."""

    def seconds(self, workload: Workload, repeats: int) -> list[float]:
        self._time(workload.streams, math.ceil(WARM_UP_TOKENS / workload.streams), 2)
        return [self._time_workload(workload) for _ in range(repeats)]

    def _time_workload(self, workload: Workload) -> float:
        if workload.kind == "prefill":
            return self._time(workload.streams, workload.tokens, 1)
        prompts = workload.streams, workload.untimed_prompt_tokens
        first_token = self._time(*prompts, 1)
        return self._time(*prompts, 1 + workload.tokens) - first_token

    def _time(self, streams: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = [random_prompt(prompt_tokens) for _ in range(streams)]
        start = time.perf_counter()
        made = self.generate(prompts, new_tokens)
        elapsed = time.perf_counter() - start
        if made != (wanted := streams * new_tokens):
            raise OploomError(f"{type(self).__name__} made {made} tokens, not {wanted}.")
        return elapsed


class Oploom(Engine):
    def __init__(self, model: str, quant: str, threads: int) -> None:
        self._model = load_oploom(model, quant, threads)
        self._threads = threads

    def generate(self, prompts: list[list[int]], new_tokens: int) -> int:
        replies = self._model.generate_many(prompts, max_tokens=new_tokens, **PLAIN_DECODING)
        return sum(reply.usage.completion_tokens for reply in replies)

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
            self._pipeline = self._load(gguf, {"INFERENCE_NUM_THREADS": threads, **properties})
        except ImportError:
            raise OploomError("--openvino needs the extra: pip install -e '.[bench]'") from None
        except RuntimeError as error:
            if re.search("Unsupported quantization type|gguf_tensor_to_f16", str(error)):
                raise UnsupportedFileError(f"OpenVINO GenAI cannot read {gguf.name}.") from None
            raise OploomError(f"OpenVINO GenAI failed to load {gguf}: {error}") from None

    def _load(self, gguf: Path, properties: dict[str, Any]) -> Any:
        from openvino_genai import LLMPipeline

        return LLMPipeline(gguf, "CPU", **properties)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> int:
        reply = self._pipeline.generate(_openvino_ids(prompts), _openvino_config(new_tokens))
        return sum(map(len, reply.tokens))


class OpenVinoBatching(OpenVino):
    def _load(self, gguf: Path, properties: dict[str, Any]) -> Any:
        from openvino_genai import ContinuousBatchingPipeline, SchedulerConfig

        scheduler = SchedulerConfig()
        scheduler.cache_size = OPENVINO_CACHE_GB
        return ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> int:
        ids = [_openvino_ids([prompt]) for prompt in prompts]
        replies = self._pipeline.generate(ids, [_openvino_config(new_tokens)] * len(ids))
        return sum(len(reply.m_generation_ids[0]) for reply in replies)


def _openvino_ids(prompts: list[list[int]]) -> Any:
    import numpy as np
    import openvino

    return openvino.Tensor(np.array(prompts, np.int64))


def _openvino_config(new_tokens: int) -> Any:
    from openvino_genai import GenerationConfig

    return GenerationConfig(max_new_tokens=new_tokens, do_sample=False, ignore_eos=True)
