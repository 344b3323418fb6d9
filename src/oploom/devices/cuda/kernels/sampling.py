"""The choice of tokens, in four launches and with no sort.

1. `_score` adjusts each chunk of a row, and notes the best of the chunk and of each group in it.
2. `_cut` settles a greedy or failed choice. For any other, it finds the lowest score in the top k.
3. `_race` weighs each chunk, and finds its fastest token.
4. `_draw` takes the fastest of all. If that lies outside the nucleus, the heavier ones race again.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from oploom import ops
from oploom.devices.cuda.kernels.common import await_inputs
from oploom.devices.cuda.kernels.ranking import (
    LOWEST_RANK,
    from_ordinal,
    index_of,
    ordinal,
    ranked,
)
from oploom.devices.cuda.launching import Launcher
from oploom.graph import Node, Value
from oploom.ops.sampling import COLDEST, FAILED, LATEST, Choice
from oploom.tensor import FLOAT32, INT32, TensorType

_CHUNK = tl.constexpr(2048)
_GROUP = tl.constexpr(32)
_BLOCK = tl.constexpr(4096)
"""What a program that has a whole row to itself reads at a time."""
MOST_TOKENS = _BLOCK.value * _CHUNK.value

_COLDEST, _FAILED, _LATEST = map(tl.constexpr, (COLDEST, FAILED, LATEST))
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-(1 << 31))
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P = (
    tl.constexpr(Choice[name].value) for name in ("TEMPERATURE", "TOP_K", "TOP_P", "MIN_P")
)
_REPETITION, _PRESENCE, _FREQUENCY = (
    tl.constexpr(Choice[f"{name}_PENALTY"].value)
    for name in ("REPETITION", "PRESENCE", "FREQUENCY")
)
_ROW, _KEY, _BIASES, _HISTORY, _REPLY, _MASK, _WIDTH = (
    tl.constexpr(Choice[name].value)
    for name in ("ROW", "KEY", "BIASES", "HISTORY", "REPLY", "MASK", "WIDTH")
)


def with_working_rows(node: Node, quant: str) -> list[Node]:
    """They are in the plan's workspace, since scratch would be held by each captured graph."""
    choices, padded = node.outputs[0].type.shape[0], _chunks(node.input_types[0].shape[1])
    padded *= _CHUNK.value
    types = dict.fromkeys(["scores", "speeds"], TensorType((choices, padded), FLOAT32))
    types |= dict.fromkeys(
        ["peaks", "listed"], TensorType((choices, padded // _GROUP.value), INT32)
    )
    working = [Value(f"{node.name}:{name}", each) for name, each in types.items()]
    return [replace(node, outputs=[*node.outputs, *working])]


def sample(launcher: Launcher, op: ops.Sample, *operands: torch.Tensor) -> None:
    logits, choices, words, tokens, scores, speeds, peaks, listed = operands
    count, size, chunks = len(choices), logits.shape[1], _chunks(logits.shape[1])
    leaders = launcher.scratch(count, chunks, dtype=torch.int64)
    masses, bounds = launcher.scratch(count, chunks), launcher.scratch(count, 2)
    lengths = [launcher.length(each) for each in (logits, choices, words)]
    each_chunk, each_row = (count, chunks), (count,)
    whole = {"CHUNKS": max(128, triton.next_power_of_2(chunks)), "num_warps": 16}

    arguments = logits, choices, words, *lengths, scores, speeds, peaks, leaders, size
    launcher.run(_score, each_chunk, *arguments, num_warps=8)
    arguments = choices, scores, peaks, listed, leaders, bounds, tokens, size, chunks
    launcher.run(_cut, each_row, *arguments, **whole)
    launcher.run(_race, each_chunk, choices, bounds, scores, speeds, leaders, masses, num_warps=8)
    arguments = choices, bounds, scores, speeds, leaders, masses, tokens, chunks
    launcher.run(_draw, each_row, *arguments, **whole)


def _chunks(size: int) -> int:
    return -(-size // _CHUNK.value)


@triton.jit
def _score(
    logits: tl.tensor,
    choices: tl.tensor,
    words: tl.tensor,
    row_count: tl.tensor,
    choice_count: tl.tensor,
    word_count: tl.tensor,
    scores: tl.tensor,
    spare: tl.tensor,
    peaks: tl.tensor,
    leaders: tl.tensor,
    size: int,
    OVERLAP: tl.constexpr,
) -> None:
    number, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _CHUNK
    part, choice = number * tl.num_programs(1) + tl.program_id(1), choices + number * _WIDTH
    own = tl.arange(0, _CHUNK)
    token, scores = first + own, scores + part * _CHUNK
    await_inputs(OVERLAP)
    # All are loaded before the first branch, so that their delays overlap.
    row, limit, temperature = (
        tl.load(choice + _ROW),
        tl.load(word_count),
        tl.load(choice + _TEMPERATURE),
    )
    mask, mask_end = _span(choice + _MASK, limit)
    biases, biases_end = _span(choice + _BIASES, limit)
    history, history_end = _span(choice + _HISTORY, limit)
    if not ((number < tl.load(choice_count)) & (row >= 0) & (row < tl.load(row_count))):
        tl.store(leaders + part, LOWEST_RANK)
        return

    x = tl.load(logits + row.to(tl.int64) * size + token, token < size).to(tl.float32)
    x = tl.where(token < size, x, -_INFINITY)
    if mask_end - mask >= (size + 31) // 32:
        bits = tl.load(words + mask + (token >> 5), token < size, other=0)
        x = tl.where((bits >> (token & 31) & 1 != 0) | (x != x), x, -_INFINITY)
    end = tl.minimum(first + _CHUNK, size)
    if biases < biases_end:
        tl.store(scores + own, x)
        tl.debug_barrier()
        for start in range(biases, biases_end, 2 * _CHUNK):
            at = own.to(tl.int64) * 2 + start
            ids = tl.load(words + at, at + 1 < biases_end, other=-1)
            is_own = (ids >= first) & (ids < end)
            amounts = tl.load(words + at + 1, is_own).to(tl.float32, bitcast=True)
            tl.atomic_add(scores + (ids - first), amounts, is_own, sem="relaxed")
        tl.debug_barrier()
        x = tl.load(scores + own, volatile=True)
    if history < history_end:
        # The lowest bit says that a token is in the history, and the rest count it in the reply.
        tallies = (spare + part * _CHUNK).to(tl.pointer_type(tl.int32))
        tl.store(tallies + own, 0)
        tl.debug_barrier()
        reply, reply_end = _span(choice + _REPLY, limit)
        _tally(tallies, first, end, words, history, history_end, ONCE=True)
        _tally(tallies, first, end, words, reply, reply_end, ONCE=False)
        tl.debug_barrier()
        tally = tl.load(tallies + own, volatile=True)
        factor, count = tl.load(choice + _REPETITION).to(tl.float32), (tally >> 1).to(tl.float32)
        lowered = tl.where(x < 0, x * factor, tl.div_rn(x, factor))
        lowered -= tl.load(choice + _PRESENCE).to(tl.float32) * tl.minimum(count, 1.0)
        lowered -= tl.load(choice + _FREQUENCY).to(tl.float32) * count
        x = tl.where(tally & 1 != 0, lowered, x)

    tl.store(leaders + part, tl.max(ranked(x, token)))
    if temperature > 0:
        tl.debug_barrier()
        tl.store(scores + own, x)
        GROUPS: tl.constexpr = _CHUNK // _GROUP
        peak = tl.max(tl.reshape(ordinal(x), (GROUPS, _GROUP)), 1)
        tl.store(peaks + part * GROUPS + tl.arange(0, GROUPS), peak)


@triton.jit
def _span(bounds: tl.tensor, limit: tl.tensor) -> tl.tuple:
    start, end = tl.load(bounds), tl.load(bounds + 1)
    start = tl.where(start > 0, tl.where(start < limit, start.to(tl.int32), limit), 0)
    return start, tl.where(end > 0, tl.where(end < limit, end.to(tl.int32), limit), 0)


@triton.jit
def _tally(
    tallies: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    words: tl.tensor,
    span: tl.tensor,
    span_end: tl.tensor,
    ONCE: tl.constexpr,
) -> None:
    for start in range(span, span_end, _CHUNK):
        at = tl.arange(0, _CHUNK).to(tl.int64) + start
        ids = tl.load(words + at, at < span_end, other=-1)
        is_own = (ids >= first) & (ids < end)
        if ONCE:
            tl.atomic_or(tallies + (ids - first), 1, is_own, sem="relaxed")
        else:
            tl.atomic_add(tallies + (ids - first), 2, is_own, sem="relaxed")


@triton.jit(do_not_specialize=["size", "chunks"])
def _cut(
    choices: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    listed: tl.tensor,
    leaders: tl.tensor,
    bounds: tl.tensor,
    tokens: tl.tensor,
    size: int,
    chunks: int,
    CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The bounds are the best score, or infinity if the choice is made, and the lowest to pass."""
    number, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    choice, groups = choices + number * _WIDTH, chunks * (_CHUNK // _GROUP)
    await_inputs(OVERLAP)
    temperature, top_k = tl.load(choice + _TEMPERATURE), tl.load(choice + _TOP_K)
    leader = tl.max(tl.load(leaders + number * chunks + chunk, chunk < chunks, other=LOWEST_RANK))
    best = from_ordinal((leader >> 32).to(tl.int32))
    is_sound = (leader != LOWEST_RANK) & (tl.abs(best) < _INFINITY)
    is_drawn = is_sound & (temperature > 0)
    tl.store(tokens + number, tl.where(is_sound, index_of(leader), _FAILED))
    tl.store(bounds + 2 * number, tl.where(is_drawn, best, _INFINITY))

    least = tl.full((), _LOWEST, tl.int32)
    if is_drawn & (top_k >= 1) & (top_k < size):
        k, peaks, listed = top_k.to(tl.int32), peaks + number * groups, listed + number * groups
        # k scores reach the k-th peak, and all that pass it lie in fewer than k groups.
        least = _kth_largest(peaks, None, groups // _GROUP, k)
        count = 0
        for start in range(0, groups, _BLOCK):
            group = start + tl.arange(0, _BLOCK)
            passes = tl.load(peaks + group, group < groups, other=_LOWEST) > least
            places = count + tl.cumsum(passes.to(tl.int32), 0)
            tl.store(listed + places - 1, group, passes)
            count = tl.max(places)
        tl.debug_barrier()
        least = tl.maximum(least, _kth_largest(scores + number * chunks * _CHUNK, listed, count, k))
    tl.store(bounds + 2 * number + 1, tl.where(least == _LOWEST, -_INFINITY, from_ordinal(least)))


@triton.jit
def _kth_largest(x: tl.tensor, listed: tl.tensor, count: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Its ordinal, four bits at a time, or the lowest if there are fewer than k.

    It looks at so many groups: those of floats that are listed, or else the first, of ordinals.
    """
    LINES: tl.constexpr = _BLOCK // _GROUP
    digit = tl.maximum(15 - tl.arange(0, 32), 0)
    found = tl.full((), 0, tl.uint32)
    for step in range(8):
        shift = tl.full((), 28 - 4 * step, tl.uint32)
        counts = tl.full((32,), 0, tl.int32)
        for start in range(0, count, LINES):
            line = start + tl.arange(0, LINES)[:, None]
            group = line if listed is None else tl.load(listed + line, line < count, other=0)
            found_here = tl.load(x + group * _GROUP + tl.arange(0, _GROUP)[None, :], line < count)
            bits = (found_here if listed is None else ordinal(found_here)) ^ _LOWEST
            bits = bits.to(tl.uint32, bitcast=True)
            # Places count down from the top of the range that is left. What lies above is first.
            place = 15 - tl.minimum((bits - found) >> shift, 15).to(tl.int32)
            place = tl.where((line < count) & (bits >= found), place, 16)
            counts += tl.histogram(tl.reshape(place, (_BLOCK,)), 32)
        found += tl.max(tl.where(tl.cumsum(counts, 0) >= k, digit, 0)).to(tl.uint32) << shift
    return found.to(tl.int32, bitcast=True) ^ _LOWEST


@triton.jit
def _race(
    choices: tl.tensor,
    bounds: tl.tensor,
    scores: tl.tensor,
    speeds: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """For top-p, it leaves the speeds, and weights in place of the scores."""
    number, own = tl.program_id(0).to(tl.int64), tl.arange(0, _CHUNK)
    part, choice = number * tl.num_programs(1) + tl.program_id(1), choices + number * _WIDTH
    token, at = tl.program_id(1) * _CHUNK + own, part * _CHUNK + own
    await_inputs(OVERLAP)
    best, least = tl.load(bounds + 2 * number), tl.load(bounds + 2 * number + 1)
    if best == _INFINITY:
        return

    x, temperature = tl.load(scores + at), tl.load(choice + _TEMPERATURE).to(tl.float32)
    weight = tl.exp((x - best) / tl.maximum(temperature, _COLDEST))
    weight = tl.where((x >= least) & (weight > 0), weight, 0.0)

    bits = token.to(tl.uint32)
    for i in tl.static_range(2):  # This is `scramble`, whose loop over a list Triton refuses.
        bits ^= tl.load(choice + _KEY + i).to(tl.int64).to(tl.uint32)
        bits = (bits ^ bits >> 16) * 0x7FEB352D
        bits = (bits ^ bits >> 15) * 0x846CA68B
    uniform = tl.minimum((((bits ^ bits >> 16) >> 1).to(tl.float32) + 0.5) * 2.0**-31, _LATEST)
    # -log1p(-uniform): the quotient undoes the rounding of `rest`.
    rest = 1 - uniform
    time = tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1)))
    is_light = (weight < tl.load(choice + _MIN_P).to(tl.float32)) & (x < best)
    speed = tl.where(is_light, 0.0, weight / time)

    tl.store(leaders + part, tl.max(ranked(speed, token)))
    if tl.load(choice + _TOP_P) < 1:
        tl.store(masses + part, tl.sum(weight))
        tl.store(scores + at, weight)
        tl.store(speeds + at, speed)


@triton.jit(do_not_specialize=["chunks"])
def _draw(
    choices: tl.tensor,
    bounds: tl.tensor,
    weights: tl.tensor,
    speeds: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    chunks: int,
    CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One pass sums what is heavier than the winner, and finds who would win in its place."""
    number, chunk, padded = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS), chunks * _CHUNK
    weights, speeds = weights + number * padded, speeds + number * padded
    await_inputs(OVERLAP)
    if tl.load(bounds + 2 * number) == _INFINITY:
        return

    top_p, parts = tl.load(choices + number * _WIDTH + _TOP_P), number * chunks + chunk
    winner = index_of(tl.max(tl.load(leaders + parts, chunk < chunks, other=LOWEST_RANK)))
    in_doubt = top_p < 1
    total = tl.sum(tl.load(masses + parts, chunk < tl.where(in_doubt, chunks, 0), other=0.0))
    while in_doubt:
        own = tl.load(weights + winner)
        mass = tl.full((2 * _BLOCK,), 0, tl.float32)
        fastest, rival = mass, tl.full((2 * _BLOCK,), 0, tl.int32)
        for start in range(0, tl.where(own < 1, padded, 0), 2 * _BLOCK):
            token = start + tl.arange(0, 2 * _BLOCK)
            weight = tl.load(weights + token, token < padded, other=0.0)
            speed = tl.load(speeds + token, token < padded, other=0.0)
            mass += tl.where(weight > own, weight, 0.0)
            leads = (weight > own) & (speed > fastest)
            fastest, rival = tl.where(leads, speed, fastest), tl.where(leads, token, rival)
        heavier = tl.sum(mass)
        in_doubt = (heavier > 0) & (heavier >= top_p * total)
        winner = tl.where(in_doubt, index_of(tl.max(ranked(fastest, rival))), winner)
    tl.store(tokens + number, winner)
