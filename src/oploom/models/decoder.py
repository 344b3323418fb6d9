"""Sugar over GraphBuilder, with which a family of decoders reads like its equations."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from oploom import ops
from oploom.errors import CheckpointError
from oploom.graph import Graph, GraphBuilder
from oploom.models.rope import Rotation

STEP_INPUTS = ("tokens", "positions", "sequences", "page_table", "wanted")
"""What each step gives a decoder. `wanted` lists the rows whose logits it returns."""


@dataclass(frozen=True, slots=True)
class Cache:
    kv_heads: int
    head_size: int
    layer: int


@dataclass(frozen=True, slots=True)
class Decoder:
    """A graph of STEP_INPUTS, and what its other inputs must be bound to."""

    graph: Graph
    weights: dict[str, tuple[int, ...]]
    """The shape of each tensor that comes from the checkpoint."""
    tables: dict[str, np.ndarray[Any, Any]]
    caches: dict[str, Cache]
    layers: int
    vocab_size: int
    context: int


@dataclass(frozen=True, slots=True)
class Scope:
    """A prefix of the checkpoint's names: `layer / "mlp" / "up_proj"`."""

    name: str

    def __truediv__(self, part: str | int) -> Scope:
        return Scope(f"{self.name}.{part}")


@dataclass(frozen=True, slots=True)
class Activation:
    """A tensor with a row of this shape for each token."""

    builder: DecoderBuilder
    name: str
    shape: tuple[int, ...]

    def __add__(self, other: Activation) -> Activation:
        return self.builder.apply(ops.Add(), self, other)

    def __mul__(self, other: Activation) -> Activation:
        return self.builder.apply(ops.Multiply(), self, other)


class DecoderBuilder:
    """`stored` names the tensors that the checkpoint has, and `source` the file of its config."""

    def __init__(self, stored: Container[str], source: str = "config.json") -> None:
        self.stored = stored
        self._source = source
        self._weights: dict[str, tuple[int, ...]] = {}
        self._tables: dict[str, np.ndarray[Any, Any]] = {}
        self._caches: dict[str, Cache] = {}
        self._layer = 0
        self._layers = 0
        self._angles: dict[Rotation, str] = {}
        # A GraphBuilder starts from its inputs, and these are known only at the end.
        self._steps: list[Callable[[GraphBuilder], None]] = []

    def layers(self, scope: Scope, count: int) -> Iterator[Scope]:
        """The scope of each layer. What is added meanwhile belongs to it, for a device map.

        The embedding goes with the first layer and the head with the last, so they add no border.
        """
        for index in range(count):
            self._layer, self._layers = self._layers, self._layers + 1
            yield scope / index

    def weight(self, scope: Scope, *shape: int) -> str:
        if scope.name not in self.stored:
            raise CheckpointError(f"The weights lack {scope.name}, which {self._source} calls for.")
        self._weights[scope.name] = shape
        return scope.name

    def apply(
        self,
        op: ops.Operator,
        *inputs: Activation | str,
        shape: tuple[int, ...] | None = None,
        name: str | None = None,
    ) -> Activation:
        """Add any operator. Its rows have `shape`, or else that of its first activation's."""
        names = [each if isinstance(each, str) else each.name for each in inputs]
        output = names[0] if op.in_place else name or f"{op.name}.{len(self._steps)}"
        layer = self._layer
        self._steps.append(lambda graph: graph.add(op, names, [output], layer))
        shape = shape or next(each.shape for each in inputs if isinstance(each, Activation))
        return Activation(self, output, shape)

    def reshape(self, x: Activation, *shape: int) -> Activation:
        name = f"view.{len(self._steps)}"
        self._steps.append(lambda graph: graph.reshape(x.name, lambda s: (s[0], *shape), name))
        return Activation(self, name, shape)

    def embed(self, scope: Scope, vocab_size: int, width: int) -> Activation:
        table = self.weight(scope / "weight", vocab_size, width)
        return self.apply(ops.Embedding(), table, "tokens", shape=(width,))

    def linear(self, x: Activation, scope: Scope, width: int, bias: bool = False) -> Activation:
        weight = self.weight(scope / "weight", width, x.shape[-1])
        biases = [self.weight(scope / "bias", width)] if bias else []
        shape = (*x.shape[:-1], width)
        return self.apply(ops.Linear(), x, weight, *biases, shape=shape, name=scope.name)

    def rms_norm(self, x: Activation, scope: Scope, eps: float) -> Activation:
        weight = self.weight(scope / "weight", x.shape[-1])
        return self.apply(ops.RMSNorm(eps), x, weight, name=scope.name)

    def silu(self, x: Activation) -> Activation:
        return self.apply(ops.Silu(), x)

    def split_heads(self, x: Activation, head_size: int) -> Activation:
        return self.reshape(x, x.shape[0] // head_size, head_size)

    def merge_heads(self, x: Activation) -> Activation:
        return self.reshape(x, x.shape[0] * x.shape[1])

    def rope(self, x: Activation, rotation: Rotation) -> Activation:
        if rotation not in self._angles:
            table, shape = f"frequencies.{len(self._tables)}", (2, len(rotation.frequencies))
            self._tables[table] = np.array(rotation.frequencies, np.float32)
            angles = self.apply(ops.RotaryAngles(rotation.scale), "positions", table, shape=shape)
            self._angles[rotation] = angles.name
        return self.apply(ops.Rope(), x, self._angles[rotation])

    def attention(self, q: Activation, k: Activation, v: Activation, scope: Scope) -> Activation:
        """Causal attention, with a KV cache of its own."""
        cache, addresses = (scope / "cache").name, ("positions", "sequences", "page_table")
        kv_heads, head_size = k.shape
        self._caches[cache] = Cache(kv_heads, head_size, self._layer)
        self.apply(ops.CacheWrite(), cache, k, v, *addresses)
        return self.apply(
            ops.PagedAttention(head_size**-0.5), cache, q, *addresses, name=scope.name
        )

    def finish(self, logits: Activation, context: int) -> Decoder:
        """The compiler sees to it that rows which are not wanted are dropped early."""
        self.apply(ops.GatherRows(), logits, "wanted", name="logits")
        inputs = [*STEP_INPUTS, *self._weights, *self._tables, *self._caches]
        graph = GraphBuilder("decoder", inputs, ["logits"])
        for step in self._steps:
            step(graph)
        vocab_size = logits.shape[0]
        return Decoder(
            graph.build(),
            self._weights,
            self._tables,
            self._caches,
            self._layers,
            vocab_size,
            context,
        )
