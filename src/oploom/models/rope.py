"""The frequencies of rotary embeddings, under each way of stretching a model's context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from oploom.errors import CheckpointError
from oploom.models.config import Config


@dataclass(frozen=True, slots=True)
class Rotation:
    """Radians per position for each pair of channels, and a factor on queries and keys."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


Frequencies = np.ndarray[tuple[int, ...], np.dtype[np.float32]]

_DIVISORS = "frequency_divisors"


def read_rotation(config: Config, head_size: int, context: int) -> Rotation:
    """From `rope_parameters`, or from the older `rope_theta` and `rope_scaling`."""
    if head_size % 2:
        raise config.invalid("head_dim", f"even, as its {head_size} channels turn in pairs")
    parameters, original = config.section("rope_parameters"), "original_max_position_embeddings"
    given = config.section("rope_scaling") or parameters
    inherited = ("rope_theta", "partial_rotary_factor", original)
    top_level = {name: config.fields[name] for name in inherited if name in config.fields}
    rope = Config(
        {"rope_type": given.get("type", "default"), "rope_theta": 10000, original: context}
        | top_level
        | given
        | {name: top_level[name] for name in top_level.keys() & {original}},  # As in transformers.
        f"The RoPE section of {config.where}",
    )
    rope.only("rope_type", *_SCALINGS)
    rope.only("partial_rotary_factor", 1)
    scaling, own_fields = _SCALINGS[rope.fields["rope_type"]]
    for name in rope.fields.keys() - {"type", "rope_type", _DIVISORS, *inherited, *own_fields}:
        rope.only(name)
    for name, value in parameters.items():
        if value != "default" and name != "type" and rope.fields.get(name) != value:
            raise CheckpointError(
                f"{config.where} contradicts itself: {name} is {value!r} in rope_parameters, "
                f"but {rope.fields.get(name)!r} by the older keys."
            )

    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    periods = (rope.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, scale = scaling(rope, np.reciprocal(periods), context)
    return Rotation(tuple(_divided(rope, frequencies).tolist()), scale)


def _divided(rope: Config, frequencies: Frequencies) -> Frequencies:
    """GGUF holds llama3's scaling as its outcome: a divisor for each pair."""
    divisors = rope.fields.get(_DIVISORS, [1] * len(frequencies))
    if not isinstance(divisors, list) or len(divisors) != len(frequencies):
        raise rope.invalid(_DIVISORS, f"a list of {len(frequencies)} numbers")
    checked = [Config({_DIVISORS: each}, rope.where).number(_DIVISORS) for each in divisors]
    return np.asarray(frequencies / np.array(checked), np.float32)


def _unscaled(rope: Config, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    return frequencies, 1.0


def _linear(rope: Config, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    return _slow_down(frequencies, rope.number("factor"), share=1.0), 1.0


def _llama3(rope: Config, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    """Slow the pairs that made few turns in the original context, and keep those that made many."""
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many < few:
        raise rope.invalid("high_freq_factor", "at least low_freq_factor")
    turns = frequencies * rope.size("original_max_position_embeddings") / math.tau
    share = np.interp(turns, [few, many], [1, 0])
    return _slow_down(frequencies, rope.number("factor"), share), 1.0


def _yarn(rope: Config, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    """As llama3, but with a ramp over the pairs' numbers, and with sharper attention."""
    original, pairs = rope.size("original_max_position_embeddings"), len(frequencies)
    factor, base = rope.number("factor", context / original), rope.number("rope_theta")
    if base <= 1:
        raise rope.invalid("rope_theta", "above 1")
    first, last = (
        pairs * math.log(original / (turns * math.tau), base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    scale = sharpening(1)
    if rope.fields.get("mscale") and rope.fields.get("mscale_all_dim"):
        scale = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    return _slow_down(frequencies, factor, share), rope.number("attention_factor", scale)


def _slow_down(frequencies: Frequencies, factor: float, share: float | np.ndarray) -> Frequencies:
    exact = frequencies.astype(np.float64)
    return (exact * (1 - share) + exact / factor * share).astype(np.float32)


_YARN_FIELDS = (
    "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate finetuned"
)
_SCALINGS: dict[
    str, tuple[Callable[[Config, Frequencies, int], tuple[Frequencies, float]], list[str]]
] = {
    "default": (_unscaled, []),
    "linear": (_linear, ["factor"]),
    "llama3": (_llama3, ["factor", "low_freq_factor", "high_freq_factor"]),
    "yarn": (_yarn, _YARN_FIELDS.split()),
}
