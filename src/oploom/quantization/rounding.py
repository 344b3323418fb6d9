"""Rounds rotated rows column by column, so that each makes up for the errors of those before.

With the Hessian as L @ L.T, the loss is |(rows - rounded) @ L|^2. Its term j involves only the
columns from j on, so going from last to first, each has one best value, and is rounded to that.
This is GPTQ in the form that needs no inverse.
"""

import numpy as np

from oploom.ops.encoded import encode_rows
from oploom.tensor import BFLOAT16, FLOAT32, Array
from oploom.tensor.encodings import Encoding

# The multiplier of a block's largest value. It leaves room for the search, and for feedback.
_NOMINAL_MULTIPLIER = 96
_LARGEST_MULTIPLIER = 127
_SMALLEST_SCALE = 1e-30
# How far beyond the end of the 4-bit codes a group's largest value is tried.
_OVERSHOOTS = -1.1, 0.6


def round_rows(rows: Array, factor: Array, encoding: Encoding, candidates: int) -> Array:
    """The bytes of `rows`. `factor` is L."""
    columns = np.ascontiguousarray(rows.T)
    errors, codes = np.empty_like(columns), np.empty(columns.shape, np.int8)
    multipliers = np.empty((len(columns) // encoding.group, len(rows)), np.int8)
    scales = np.empty((-(-len(columns) // encoding.block), len(rows)), FLOAT32)
    half = 1 << encoding.codes.bits - 1

    for block in _backwards(0, len(columns), encoding.block):
        pulls = factor[block.stop :, block].T @ errors[block.stop :]
        peak = abs(columns[block] + pulls / factor.diagonal()[block, None]).max(0)
        scale = np.maximum(peak / (half * _NOMINAL_MULTIPLIER), _SMALLEST_SCALE)
        scales[block.start // encoding.block] = scale = scale.astype(BFLOAT16).astype(FLOAT32)
        for group in _backwards(block.start, block.stop, encoding.group):
            done, own = slice(group.stop, block.stop), factor[group, group].T
            pull = pulls[group.start - block.start :][: encoding.group]
            pull += factor[done, group].T @ errors[done]
            targets = (columns[group] + np.linalg.inv(own) @ pull) / scale
            codes[group], chosen = _round_group(targets, own, half, candidates)
            multipliers[group.start // encoding.group] = chosen
            errors[group] = columns[group] - codes[group] * (chosen * scale)
    return encode_rows(encoding, codes.T, multipliers.T, np.ascontiguousarray(scales.T))


def _backwards(start: int, stop: int, size: int) -> list[slice]:
    return [slice(i, min(i + size, stop)) for i in range(start, stop, size)][::-1]


def _round_group(targets: Array, upper: Array, half: int, candidates: int) -> tuple[Array, Array]:
    """The codes and the multiplier of each row: the best of several, each rounded with feedback."""
    size, rows = targets.shape
    multipliers = _multipliers_to_try(targets, half, candidates)
    # In units of each candidate's own step.
    errors = (targets[:, None] / multipliers).reshape(size, -1)
    codes, losses = np.empty_like(errors), np.empty_like(errors)
    shares = np.ascontiguousarray(upper / upper.diagonal()[:, None])
    for j in reversed(range(size)):
        best = np.dot(shares[j, j:], errors[j:], out=losses[j])
        np.rint(best, out=codes[j]).clip(-half, half - 1, out=codes[j])
        errors[j] -= codes[j]
    losses -= codes
    totals = np.square(upper.diagonal()) @ np.square(losses, out=losses)
    winners = (totals.reshape(-1, rows) * np.square(multipliers)).argmin(0) * rows + np.arange(rows)
    return codes.take(winners, axis=1), multipliers.take(winners)


def _multipliers_to_try(targets: Array, half: int, candidates: int) -> Array:
    """Each puts the value that is farthest from zero near the extra code, which is negative."""
    highest, lowest = targets.max(0), targets.min(0)
    peak = np.where(highest > -lowest, highest, lowest)
    overshoots = np.linspace(*_OVERSHOOTS, 2 * candidates + 1, dtype=FLOAT32)[1::2, None]
    sizes = np.rint(abs(peak) / (half + overshoots * (half / 8) ** 0.5))
    sizes = sizes.clip(1, _LARGEST_MULTIPLIER)
    multipliers: Array = np.copysign(sizes, -peak)
    return multipliers
