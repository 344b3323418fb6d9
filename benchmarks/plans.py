"""What a plan costs beyond its kernels, and a user's Llama block beside the built-in one.

python benchmarks/plans.py
"""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
from command_line import new_parser, positive, run
from ml_dtypes import bfloat16
from tables import markdown

import oploom
from oploom import GraphBuilder, ops
from oploom.devices import find_device
from oploom.models.config import Config
from oploom.models.decoder import Activation, DecoderBuilder, Scope
from oploom.models.llama import Llama

WIDTH, MLP, HEADS, KV_HEADS, HEAD = 2048, 5632, 32, 8, 64
SHAPES = {
    "q": (WIDTH, WIDTH),
    "k": (KV_HEADS * HEAD, WIDTH),
    "v": (KV_HEADS * HEAD, WIDTH),
    "o": (WIDTH, WIDTH),
    "gate": (MLP, WIDTH),
    "up": (MLP, WIDTH),
    "down": (WIDTH, MLP),
    "norm1": (WIDTH,),
    "norm2": (WIDTH,),
}
ADDRESSES = ["positions", "sequences", "page_table"]
CHAIN = 1000


def medians(calls: list[Callable[[], Any]], rounds: int, repeats: int) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            call()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            own.append((time.perf_counter() - start) / repeats)
    return [median(own) for own in times]


def overheads(rounds: int) -> str:
    g = GraphBuilder("chain", ["x0"], [f"x{CHAIN}"])
    for i in range(CHAIN):
        g.add(ops.Mul(1), [f"x{i}"], [f"x{i + 1}"])
    x = np.ones(16, np.float32)
    chain, one = oploom.compile(g.build(), threads=1), oploom.compile(ops.Mul(1), threads=1)
    two, in_place = oploom.compile(ops.Add()), oploom.compile(ops.MulTo())
    y = x.copy()
    calls = [lambda: chain(x), lambda: one(x), lambda: two(x, x), lambda: in_place(y, x)]
    long, *short = medians(calls, rounds, repeats=500)
    labels = ["Each node", "A call with one input", "A call with two", "A call that works in place"]
    costs = [(long - short[0]) / (CHAIN - 1), *short]
    return markdown(
        ["Overhead", "µs"], [[a, f"{b * 1e6:.2f}"] for a, b in zip(labels, costs, strict=True)]
    )


def users_block(attend: Callable[[GraphBuilder], None], extra: list[str]) -> Any:
    g = GraphBuilder("block", ["x", *extra, *SHAPES], ["x"])
    g.add(ops.RMSNorm(), ["x", "norm1"], ["h"])
    for name in "qkv":
        g.add(ops.Linear(), ["h", name], [f"{name}_flat"])
    attend(g)
    g.add(ops.Linear(), ["merged", "o"], ["attended"])
    g.add(ops.AddTo(), ["x", "attended"], ["x"])
    g.add(ops.RMSNorm(), ["x", "norm2"], ["m"])
    g.add(ops.Linear(), ["m", "gate"], ["g"])
    g.add(ops.Linear(), ["m", "up"], ["u"])
    g.add(ops.Silu(), ["g"], ["s"])
    g.add(ops.MulTo(), ["s", "u"], ["s"])
    g.add(ops.Linear(), ["s", "down"], ["d"])
    g.add(ops.AddTo(), ["x", "d"], ["x"])
    return g.build()


def paged(g: GraphBuilder) -> None:
    for name in "qkv":
        g.reshape(f"{name}_flat", lambda s: (s[0], -1, HEAD), f"{name}_heads")
    g.add(ops.RotaryAngles(), ["positions", "frequencies"], ["angles"])
    for name in "qk":
        g.add(ops.Rope(), [f"{name}_heads", "angles"], [f"{name}_turned"])
    g.add(ops.CacheWrite(), ["cache", "k_turned", "v_heads", *ADDRESSES], ["cache"])
    g.add(ops.PagedAttention(HEAD**-0.5), ["cache", "q_turned", *ADDRESSES], ["heads"])
    g.reshape("heads", lambda s: (s[0], WIDTH), "merged")


def plain(g: GraphBuilder, past: int) -> None:
    for name in "qkv":
        g.reshape(f"{name}_flat", lambda s: (1, s[0], -1, HEAD), f"{name}_4d")
        if name != "v":
            g.add(ops.LlamaRotatePosition2D(), [f"{name}_4d", "ids", "sin", "cos"], [f"{name}_4d"])
        g.reshape(f"{name}_4d", lambda s: s[1:], f"{name}_heads")
        g.add(ops.PermuteSelf([1, 0, 2]), [f"{name}_heads"], [f"{name}_heads"])
    for name in "kv":
        store = ops.CopyKVCache(0, 0, KV_HEADS, past)
        g.add(store, [f"{name}_cache", f"{name}_heads"], [f"{name}_cache"])
    attention = ops.Attention(HEADS // KV_HEADS, HEAD**-0.5)
    g.add(attention, ["q_heads", "k_cache", "v_cache", "mask"], ["heads"])
    g.add(ops.PermuteSelf([1, 0, 2]), ["heads"], ["heads"])
    g.reshape("heads", lambda s: (s[0], WIDTH), "merged")


class Everything:
    def __contains__(self, name: object) -> bool:
        return True


def built_in_block() -> tuple[Any, dict[str, Any]]:
    """The family's own code for one layer, and its constants but for the cache."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_attention_heads": HEADS}
    more = {"num_key_value_heads": KV_HEADS, "num_hidden_layers": 1, "vocab_size": 1}
    llama, g = Llama(Config(sizes | more)), DecoderBuilder(Everything())  # type: ignore[arg-type]
    # With no embedding, the input named "tokens" holds the hidden states.
    x = llama.layer(g, Activation(g, "tokens", (WIDTH,)), Scope("layer"))
    decoder = g.finish(x, context=1)
    return decoder.graph, weights(decoder.weights) | decoder.tables


def weights(shapes: dict[str, Any]) -> dict[str, Any]:
    random = np.random.default_rng(0)
    return {
        n: (random.standard_normal(s, np.float32) / 50).astype(bfloat16) for n, s in shapes.items()
    }


def blocks(tokens: int, past: int, rounds: int) -> list[str]:
    cpu, keys = find_device("cpu"), past + tokens
    pages = -(-keys // ops.PAGE_TOKENS)
    cache = cpu.allocate(cpu.cache_type(pages, KV_HEADS, HEAD))
    positions = np.arange(past, keys)
    addresses = [positions, np.zeros(tokens, int), np.arange(pages)[None]]
    x = np.random.default_rng(1).standard_normal((tokens, WIDTH), np.float32)

    graph, constants = built_in_block()
    own = oploom.compile(graph, "cpu", constants | {"layer.self_attn.cache": cache}, "int8")
    shared = weights(SHAPES)
    state = {"cache": cache, "frequencies": constants["frequencies.0"]}
    first = oploom.compile(users_block(paged, [*ADDRESSES, *state]), "cpu", shared | state, "int8")
    sin, cos = ops.rotary_tables(keys, HEAD)
    state = {f"{name}_cache": np.ones((KV_HEADS, keys, HEAD), np.float32) for name in "kv"}
    state |= {"sin": sin, "cos": cos}
    graph = users_block(lambda g: plain(g, past), ["ids", "mask", *state])
    second = oploom.compile(graph, "cpu", shared | state, "int8")
    mask, wanted = ~np.tri(tokens, keys, past, dtype=bool), np.arange(tokens)

    calls = [
        lambda: own(x.copy(), *addresses, wanted),
        lambda: first(x.copy(), *addresses),
        lambda: second(x.copy(), positions[None], mask),
    ]
    base, *others = medians(calls, rounds, repeats=max(1, 20 // tokens))
    return [f"{tokens} after {past}", f"{base * 1e3:.2f} ms", *(f"{t / base:.2f}x" for t in others)]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=positive, default=15)
    rounds = parser.parse_args().rounds
    print(overheads(rounds), end="\n\n")
    header = ["Tokens", "Built-in block", "Time with PagedAttention", "Time with Attention"]
    print(markdown(header, [blocks(1, 255, rounds), blocks(256, 0, rounds)]))


if __name__ == "__main__":
    run(main)
