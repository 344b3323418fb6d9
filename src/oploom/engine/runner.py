"""A checkpoint compiled to a plan, and the steps that feed it ragged batches."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from oploom.devices import executor_for
from oploom.engine.budget import Wishes, plan_memory
from oploom.engine.logprobs import Scorer
from oploom.engine.pages import PagedState
from oploom.engine.sampling import Choices
from oploom.engine.scheduler import Chunk, StepLimits
from oploom.errors import RequestError, UnsupportedModelError
from oploom.formats import Checkpoint
from oploom.graph.builder import Call
from oploom.host import disk_cache
from oploom.models import build_decoder
from oploom.models.decoder import Decoder
from oploom.ops import PAGE_TOKENS, Linear, Operator, PagedAttention, Sample
from oploom.runtime import Device, Plan
from oploom.tensor import FLOATS, INT32, Array, Dim, Tensor, TensorType

CLOSED = "The model is closed. Load it again to use it."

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


class Runner:
    """`promised` is memory that another runner may yet take."""

    limits = StepLimits(STEP_TOKENS, STEP_OUTPUTS, mixed_tokens=128)

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        quant: str = "auto",
        device: Any = "auto",
        threads: int | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        promised: int = 0,
        is_draft: bool = False,
    ) -> None:
        executor = executor_for(device, threads)
        first = executor.devices[0]
        self.device_name = ", ".join(each.name for each in executor.mapped) or first.name
        self.threads = max(each.threads for each in executor.devices)
        choices = (each.quants[0] for each in executor.mapped or [first])
        smallest = next((each for each in choices if each != "none"), "none")
        self.quant = smallest if quant == "auto" else quant
        executor.offering(self.quant)

        decoder = _decoder_of(checkpoint)
        wishes = Wishes(context, cache_tokens, decoder.context, is_draft)
        self.vocab_size = decoder.vocab_size
        weights = {name: checkpoint.weights[name] for name in decoder.weights}
        linears = _linears(decoder)

        def device_of(op: Operator, layer: int | None) -> Device:
            order = executor.for_layer(layer, decoder.layers)
            return next((each for each in order if each.implementation(op)), first)

        placed = [
            (device_of(Linear(), call.layer), weights[call.inputs[1]].type) for call in linears
        ]
        sizes = [(each, each.weight_bytes(weight, self.quant)) for each, weight in placed]
        self.weight_bytes = sum(size for _, size in sizes)
        # The head is the last, and a prompt passes only one row through it.
        self.linear_ops_per_token = 2 * sum(math.prod(weight.shape) for _, weight in placed[:-1])

        holders = {name: device_of(PagedAttention(), c.layer) for name, c in decoder.caches.items()}

        def cache_type(name: str, pages: int) -> TensorType:
            cache = decoder.caches[name]
            return holders[name].cache_type(pages, cache.kv_heads, cache.head_size)

        self.page_bytes = sum(cache_type(name, 1).nbytes for name in holders)
        self.budget = budget = plan_memory(
            promised + sum(size for each, size in sizes if each.has_host_memory),
            self.page_bytes,
            wishes,
            is_lazy=all(each.has_host_memory for each in holders.values()),
        )
        self.context = budget.context
        caches = {
            name: holder.allocate(cache_type(name, budget.pages), sparse=True)
            for name, holder in holders.items()
        }
        self._caches = list(caches.values())

        def store(
            description: str, produce: Callable[[], Iterable[Array]], size: int
        ) -> memoryview:
            tables = [table.tobytes() for table in decoder.tables.values()]
            key = f"{checkpoint.fingerprint} {description} {tables}"
            label = f"{checkpoint.name} ({self.quant})"
            return disk_cache.fetch("weights", key, label, produce, size)

        constants = weights | decoder.tables | caches
        self._plan: Plan | None = Plan(
            decoder.graph, executor, constants=constants, quant=self.quant, dims=_DIMS, store=store
        )
        # Kernels are specialised to this width, so it does not follow the memory that is free.
        self._table_width = -(-(context or decoder.context) // PAGE_TOKENS)
        self.plan.prepare(*self.inputs([]))
        # A choice has at most a bias for each token, a history and a mask.
        words = Dim("words", STEP_OUTPUTS * (3 * self.vocab_size + self.context + STEP_OUTPUTS))
        dims = {"logits": _DIMS["wanted"], "choices": Dim("choices", STEP_OUTPUTS), "words": words}
        self._sample = Plan(Sample(), executor, dims=dims)
        self._sample.prepare(np.empty((0, self.vocab_size), np.float32), *Choices().arrays())
        self.scorer = Scorer(executor, STEP_OUTPUTS)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            raise RequestError(CLOSED)
        return self._plan

    @property
    def most_bytes(self) -> int:
        """Of the weights and a full KV cache."""
        return self.weight_bytes + self.budget.pages * self.page_bytes

    def new_state(self) -> PagedState:
        """An empty account of the KV cache's pages."""
        return PagedState(self.budget.pages, PAGE_TOKENS, self.budget.kept_pages)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        """Carry out a list of (source, target), and empty it."""
        for source, target in copies:
            for cache in self._caches if source != target else ():
                page = cache.type.with_shape(*cache.shape[1:])
                held = cache.carve(source * page.nbytes, page)
                cache.carve(target * page.nbytes, page).fill_from(held)
        copies.clear()

    def sample(self, chunks: Sequence[Chunk], choices: Choices) -> tuple[Array, list[int]]:
        """A step's logits, and a token for each choice."""
        logits = self.step(chunks)
        tokens = self._sample(logits, *choices.arrays()).numpy().tolist() if choices.table else []
        return logits, tokens

    def step(self, chunks: Sequence[Chunk]) -> Array:
        """Add the chunks to their sequences, and give the wanted logits, in order, as new rows."""
        logits: Tensor = self.plan(*self.inputs(chunks))
        return logits.numpy()

    def inputs(self, chunks: Sequence[Chunk]) -> list[Array]:
        """The chunks as one ragged batch, in the order of STEP_INPUTS."""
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
        rows = [np.array(each, INT32) for each in (tokens, positions, sequences)]
        return [*rows, page_table, np.array(wanted, INT32)]

    def close(self) -> None:
        """Free the weights and the cache, once a step that is under way has ended."""
        self._plan, self._caches = None, []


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


def _linears(decoder: Decoder) -> list[Call]:
    calls = [step for step in decoder.graph.steps if isinstance(step, Call)]
    linears = [call for call in calls if isinstance(call.operation, Linear)]
    return [call for call in linears if call.inputs[1] in decoder.weights]
