"""A decoder's graph, cut into stages that run one after another as ordinary plans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from oploom.devices import executor_for
from oploom.graph import Graph
from oploom.graph.builder import Call, View
from oploom.models import Decoder
from oploom.ops import PAGE_TOKENS, Add, Embedding, Linear
from oploom.quantization.options import SEQUENCE_TOKENS
from oploom.runtime import Plan
from oploom.tensor import INT32, Array, Dim, Weight

_PAGES = SEQUENCE_TOKENS // PAGE_TOKENS
_TOKENS = Dim("tokens", SEQUENCE_TOKENS)

State: TypeAlias = dict[str, Array]
"""What later stages still need of one sequence, by name."""
Advance: TypeAlias = Callable[[State], State]


@dataclass(frozen=True)
class Stage:
    """The steps from the first use of `matrices`, which all multiply `source`, to the next's.

    An embedding table has no source. The product of a lone matrix may be added to a `residual`.
    """

    matrices: tuple[str, ...]
    source: str | None
    residual: str | None
    layer: int | None
    graph: Graph
    later: frozenset[str]
    """The names that are read after it."""


class Walk:
    def __init__(self, decoder: Decoder, threads: int | None) -> None:
        self.stages = _cut(decoder)
        self._executor = executor_for("cpu", threads)
        cpu = self._executor.devices[0]
        self.threads = cpu.threads
        # A sequence goes through a stage in one call, so all can use the same pages.
        self._fixed = decoder.tables | {
            name: cpu.allocate(cpu.cache_type(_PAGES, each.kv_heads, each.head_size), sparse=True)
            for name, each in decoder.caches.items()
        }

    def compile(
        self, stage: Stage, weights: Mapping[str, Weight], *, is_quantized: bool = False
    ) -> Advance:
        graph, known = stage.graph, {**weights, **self._fixed}
        constants = {name: known[name] for name in graph.inputs if name in known}
        names = [name for name in graph.inputs if name not in known]
        dims = {name: _TOKENS for name in names if name != "page_table"}
        quant = "stored" if is_quantized else "none"
        plan = Plan(graph, self._executor, constants=constants, quant=quant, dims=dims)

        def advance(state: State) -> State:
            results = plan(*(state[name] for name in names))
            made = zip(graph.outputs, results if graph.outputs[1:] else [results], strict=True)
            kept = {name: value for name, value in state.items() if name in stage.later}
            return kept | {name: value.numpy() for name, value in made}

        return advance


def start(token_ids: Sequence[int]) -> State:
    positions = np.arange(len(token_ids), dtype=INT32)
    return {
        "tokens": np.array(token_ids, INT32),
        "positions": positions,
        "sequences": np.zeros_like(positions),
        "page_table": np.arange(_PAGES, dtype=INT32)[None],
        "wanted": positions,
    }


def _cut(decoder: Decoder) -> list[Stage]:
    steps = decoder.graph.steps
    starts: dict[str, int] = {}
    groups: dict[str, dict[str, Call]] = {}
    taken = set()
    for position, step in enumerate(steps):
        match step:
            case Call(Linear(), (key, matrix, *_)) if matrix not in taken:
                taken.add(matrix)
            case Call(Embedding(), (matrix, _)):
                key = matrix
            case _:
                continue
        if matrix in decoder.weights:
            starts.setdefault(key, position if starts else 0)
            groups.setdefault(key, {})[matrix] = step

    stages, later, end = [], set(decoder.graph.outputs), len(steps)
    for key, begin in reversed(starts.items()):
        own, calls = steps[begin:end], list(groups[key].values())
        written = [name for step in own for name in _made_by(step)]
        read = dict.fromkeys(name for step in own for name in _read_by(step))
        inputs = tuple(name for name in read if name not in written)
        graph = Graph(key, inputs, tuple(name for name in written if name in later), own)
        source = None if key in decoder.weights else key
        residual = _residual(calls, graph)
        stages.append(
            Stage(tuple(groups[key]), source, residual, calls[0].layer, graph, frozenset(later))
        )
        later, end = later.union(inputs), begin
    return stages[::-1]


def _read_by(step: Call | View) -> tuple[str, ...]:
    return (step.source,) if isinstance(step, View) else step.inputs


def _made_by(step: Call | View) -> list[str]:
    if isinstance(step, View):
        return [step.name]
    return [name for name in step.outputs if name not in step.inputs]


def _residual(calls: list[Call], graph: Graph) -> str | None:
    readers = [step for step in graph.steps if calls[0].outputs[0] in _read_by(step)]
    match calls, readers:
        case [_], [Call(Add(), terms)]:
            return next((name for name in terms if name in graph.inputs), None)
    return None
