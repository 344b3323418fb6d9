"""Shares a budget of bits among the matrices."""

from collections.abc import Mapping
from itertools import pairwise

from oploom.formats.quantized import STORED_ENCODINGS

SCALE_BITS = 8 / 32 + 16 / 256
"""What the multipliers and the scales add to each weight."""
FEWEST_BITS = min(STORED_ENCODINGS)


def allocate(
    losses: Mapping[tuple[str, ...], float], sizes: Mapping[str, int], mean_bits: float
) -> dict[str, int]:
    """The bits of each matrix's codes, given what each set of matrices loses with the fewest.

    A bit more leaves a quarter of the loss. Bits go where they save the most for each byte.
    """
    upgrades = []
    for names, loss in losses.items():
        for fewer, more in pairwise(STORED_ENCODINGS):
            cost = (more - fewer) * sum(sizes[name] for name in names)
            upgrades.append((loss * (4.0**-fewer - 4.0**-more) / cost, cost, names, fewer, more))
    bits = dict.fromkeys(sizes, FEWEST_BITS)
    left = (mean_bits - SCALE_BITS - FEWEST_BITS) * sum(sizes.values())
    for _, cost, names, fewer, more in sorted(upgrades, key=lambda upgrade: -upgrade[0]):
        if cost <= left and bits[names[0]] == fewer:
            bits |= dict.fromkeys(names, more)
            left -= cost
    return bits
