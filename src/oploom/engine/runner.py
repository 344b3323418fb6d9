"""A checkpoint compiled to a plan, and the steps that feed it ragged batches."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from oploom.devices import executor_for
from oploom.engine.budget import Budget, Demand, Wishes, plan_memory
from oploom.engine.logits import Logits, rows_of
from oploom.engine.logprobs import Scorer
from oploom.engine.pages import PagedState
from oploom.engine.ragged import RaggedBatch
from oploom.engine.sampling import Choices, Chooser
from oploom.engine.scheduler import Chunk, StepLimits
from oploom.errors import RequestError, UnsupportedModelError
from oploom.formats import Checkpoint
from oploom.graph.builder import Call
from oploom.host import disk_cache
from oploom.models import build_decoder
from oploom.models.decoder import Decoder
from oploom.ops import PAGE_TOKENS, Embedding, Linear, Operator, PagedAttention
from oploom.runtime import Device, Plan
from oploom.tensor import FLOATS, Array, Encoded, TensorType

CLOSED = "The model is closed. Load it again to use it."

_BYTES_PER_LOGIT = 16  # Its own four, and room to sample and score.


class Runner:
    """`promised` is memory that another runner may yet take."""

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
        self.devices = executor.mapped or [first]
        self.queues_steps = all(each.queues_work for each in self.devices)
        self.device_name = ", ".join(each.name for each in self.devices)
        self.threads = max(each.threads for each in executor.devices)
        self.quant = _default_quant(self.devices, checkpoint) if quant == "auto" else quant
        if self.quant == "stored" and not any("stored" in each.quants for each in self.devices):
            self.quant = "none"
        executor.offering(self.quant)
        tokens = min(each.step_tokens for each in self.devices)
        self.limits = StepLimits(tokens, outputs=max(128, tokens // 16), mixed_tokens=tokens // 4)

        decoder = _decoder_of(checkpoint)
        wishes = Wishes(context, cache_tokens, decoder.context, is_draft)
        self.vocab_size = decoder.vocab_size
        weights = {name: checkpoint.weights[name] for name in decoder.weights}
        linears = _calls(decoder, Linear, weight=1)

        def device_of(op: Operator, layer: int | None) -> Device:
            order = executor.for_layer(layer, decoder.layers)
            return next((each for each in order if each.implementation(op)), first)

        placed = [(device_of(Linear(), call.layer), call.inputs[1]) for call in linears]
        # An error in the head reaches the logits undiluted.
        quant_of = {name: "int8" for _, name in placed[-1:] if self.quant == "int4"}
        if quant == "auto":
            quant_of = {name: _default_quant([each], checkpoint) for each, name in placed}
        sizes = [
            (each, each.weight_bytes(weights[name], quant_of.get(name, self.quant)))
            for each, name in placed
        ]
        self.weight_bytes = sum(size for _, size in sizes)
        # The head is the last, and a prompt passes only one row through it.
        self.linear_ops_per_token = 2 * sum(
            math.prod(weights[name].shape) for _, name in placed[:-1]
        )

        holders = {name: device_of(PagedAttention(), c.layer) for name, c in decoder.caches.items()}

        def cache_type(name: str, pages: int) -> TensorType:
            cache = decoder.caches[name]
            return holders[name].cache_type(pages, cache.kv_heads, cache.head_size)

        pages = [(each, cache_type(name, 1).nbytes) for name, each in holders.items()]
        self.page_bytes = sum(size for _, size in pages)
        # The host reads a table where its file is mapped, but a device needs a copy.
        for call in _calls(decoder, Embedding, weight=0):
            device, table = device_of(Embedding(), call.layer), weights[call.inputs[0]]
            is_shared = (device, call.inputs[0]) in placed and self.quant == "none"
            if not device.has_host_memory and not is_shared:
                sizes.append(
                    (device, (table.data if isinstance(table, Encoded) else table).type.nbytes)
                )
        logit_bytes = self.limits.outputs * self.vocab_size * _BYTES_PER_LOGIT
        sizes += [(each, logit_bytes) for each, _ in placed[-1:] if not each.has_host_memory]
        self.budget = budget = _budget(sizes, pages, promised, wishes)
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

        # Kernels are specialised to the page table's width, so it does not follow free memory.
        self._batch = RaggedBatch(self.limits, -(-(context or decoder.context) // PAGE_TOKENS))
        self._plan: Plan | None = Plan(
            decoder.graph,
            executor,
            constants=weights | decoder.tables | caches,
            quant=self.quant,
            quant_of=quant_of,
            dims=self._batch.dims,
            store=store,
            results_stay=True,
        )
        # A step evicts Python's own code and data from the CPU's caches, so it must use little.
        self._run, (logits,) = self.plan.bind(*self._batch.arrays)
        self._logits = rows_of(logits)
        self._chooser = Chooser(executor, logits)
        self.scorer = Scorer(executor, self.limits.outputs)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            raise RequestError(CLOSED)
        return self._plan

    @property
    def most_bytes(self) -> int:
        """What the weights and a full KV cache may yet take of the host's memory."""
        is_on_host = any(cache.device is None for cache in self._caches)
        return (self.weight_bytes + self.budget.pages * self.page_bytes) * is_on_host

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

    def choose(self, logits: Logits, choices: Choices) -> list[int]:
        """A token for each choice, from the last step's logits."""
        return self._chooser.choose(len(logits), choices)

    def step(self, chunks: Sequence[Chunk]) -> Logits:
        """Add the chunks to their sequences. The next step overwrites the logits.

        A GPU may still be at work when this returns. Reading the logits waits for it.
        """
        tokens, sequences, outputs = self._batch.fill(chunks)
        self._run(tokens, sequences, outputs)
        return self._logits[:outputs]

    def inputs(self, chunks: Sequence[Chunk]) -> list[Array]:
        """What `plan` takes for these chunks."""
        return self._batch.copy_of(chunks)

    def close(self) -> None:
        """Free the weights and the cache, once a step that is under way has ended."""
        if self._plan is not None:
            self._plan, self._run, self._caches = None, _refuse, []
            del self._logits, self._chooser


def _refuse(*lengths: int) -> None:
    raise RequestError(CLOSED)


def _budget(
    weights: list[tuple[Device, int]],
    pages: list[tuple[Device, int]],
    promised: int,
    wishes: Wishes,
) -> Budget:
    """From the bytes of each weight, and of a page of each cache, on their devices."""
    host = Demand(weight_bytes=promised)
    own = {
        device: Demand(f"{device.name}'s memory", free)
        for device in {device for device, _ in weights + pages}
        if (free := device.free_bytes()) is not None
    }
    for device, size in weights:
        own.get(device, host).weight_bytes += size * (device in own or device.has_host_memory)
    for device, size in pages:
        own.get(device, host).page_bytes += size
    is_roomy = all(device in own or device.has_host_memory for device, _ in pages)
    return plan_memory([host, *own.values()], wishes, is_roomy)


def _default_quant(devices: list[Device], checkpoint: Checkpoint) -> str:
    if checkpoint.as_stored:
        return "stored"
    return next((each.quants[0] for each in devices if each.quants[0] != "none"), "none")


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


def _calls(decoder: Decoder, kind: type[Operator], weight: int) -> list[Call]:
    """The uses of an operator whose input at position `weight` comes from the checkpoint."""
    calls = [step for step in decoder.graph.steps if isinstance(step, Call)]
    return [
        c for c in calls if isinstance(c.operation, kind) and c.inputs[weight] in decoder.weights
    ]
