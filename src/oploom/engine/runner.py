"""A checkpoint compiled to a plan, and the steps that feed it ragged batches."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from oploom.devices import executor_for
from oploom.engine.budget import check_context, plan_memory
from oploom.engine.pages import PageAllocator
from oploom.errors import RequestError, UnsupportedModelError
from oploom.formats import Checkpoint
from oploom.graph.builder import Call
from oploom.host import disk_cache
from oploom.models import build_decoder
from oploom.models.decoder import Decoder
from oploom.ops import PAGE_TOKENS, Linear
from oploom.runtime import Device, Executor, Plan
from oploom.tensor import FLOATS, INT32, Array, Dim, TensorType

STEP_TOKENS = 512
STEP_OUTPUTS = 128

_TOKENS = Dim("tokens", STEP_TOKENS)
_DIMS = {
    "tokens": _TOKENS,
    "positions": _TOKENS,
    "sequences": _TOKENS,
    "page_table": Dim("sequences", STEP_TOKENS),
    "wanted": Dim("outputs", STEP_OUTPUTS),
}


@dataclass(frozen=True, slots=True)
class Chunk:
    """Tokens of one sequence from position `start` on. The last `outputs` of them get logits."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    outputs: int


class Runner:
    max_step_tokens = STEP_TOKENS
    max_step_outputs = STEP_OUTPUTS

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        quant: str = "auto",
        device: str | Device | Executor = "auto",
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        executor = executor_for(device, threads)
        first = executor.devices[0]
        self.device_name, self.threads = first.name, first.threads
        self.quant = first.quants[0] if quant == "auto" else quant
        first.check_quant(self.quant)

        decoder = _decoder_of(checkpoint)
        check_context(context, decoder.context)
        self.vocab_size = decoder.vocab_size
        weights = {name: checkpoint.weights[name] for name in decoder.weights}
        matrices = [weights[name] for name in _linear_weights(decoder)]
        self.weight_bytes = sum(first.weight_bytes(each.type, self.quant) for each in matrices)
        # The head is the last, and a prompt passes only one row through it.
        self.linear_ops_per_token = 2 * sum(math.prod(each.shape) for each in matrices[:-1])

        page_bytes = sum(first.cache_type(1, *heads).nbytes for heads in decoder.caches.values())
        budget = plan_memory(self.weight_bytes, page_bytes, context, decoder.context)
        self.context = budget.context
        self.pages = PageAllocator(budget.pages, PAGE_TOKENS)
        caches = {
            name: first.allocate(first.cache_type(budget.pages, *heads), sparse=True)
            for name, heads in decoder.caches.items()
        }

        def store(
            description: str, produce: Callable[[], Iterable[Array]], size: int
        ) -> memoryview:
            key, label = checkpoint.fingerprint + description, f"{checkpoint.name} ({self.quant})"
            return disk_cache.fetch("weights", key, label, produce, size)

        constants = weights | decoder.tables | caches
        self._plan: Plan | None = Plan(
            decoder.graph, executor, constants=constants, quant=self.quant, dims=_DIMS, store=store
        )
        # Kernels are specialised to this width, so it does not follow the memory that is free.
        self._table_width = -(-(context or decoder.context) // PAGE_TOKENS)
        rows = {"page_table": (self._table_width,)}
        types = [TensorType((dim, *rows.get(name, ())), INT32) for name, dim in _DIMS.items()]
        self._plan.specialize(tuple(types))

    def step(self, chunks: Sequence[Chunk]) -> Array:
        """Add the chunks to their sequences, and give the wanted logits, in order, as new rows."""
        if (plan := self._plan) is None:
            raise RequestError("The model is closed. Load it again to use it.")
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        wanted: list[int] = []
        page_table = np.zeros((len(chunks), self._table_width), INT32)
        for number, chunk in enumerate(chunks):
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            sequences += [number] * len(chunk.tokens)
            wanted += range(len(tokens) - chunk.outputs, len(tokens))
            page_table[number, : len(chunk.pages)] = chunk.pages
        rows = np.array([tokens, positions, sequences], INT32)
        return np.asarray(plan(*rows, page_table, np.array(wanted, INT32)))

    def close(self) -> None:
        """Free the weights and the cache, once a step that is under way has ended."""
        self._plan = None


def _decoder_of(checkpoint: Checkpoint) -> Decoder:
    stored = checkpoint.weights
    decoder = build_decoder(checkpoint.config, {name: stored[name].shape for name in stored})
    for name in decoder.weights:
        if stored[name].dtype not in FLOATS:
            raise UnsupportedModelError(
                f"{name} is stored as {stored[name].dtype}, which is not supported. "
                "Use a bfloat16, float16 or float32 copy of the model."
            )
    return decoder


def _linear_weights(decoder: Decoder) -> list[str]:
    calls = [step for step in decoder.graph.steps if isinstance(step, Call)]
    return [call.inputs[1] for call in calls if isinstance(call.operation, Linear)]
