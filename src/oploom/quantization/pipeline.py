"""From a checkpoint to a quantized folder."""

import math
import os
import reprlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from oploom.api import load
from oploom.api.quality import compare
from oploom.errors import RequestError
from oploom.formats import Checkpoint, open_checkpoint
from oploom.formats.quantized import is_quantized
from oploom.formats.quantized_writer import check_destination, write_quantized
from oploom.models import build_decoder, family_for
from oploom.quantization.allocation import allocate
from oploom.quantization.calibration import AT_ONCE, calibration_sequences
from oploom.quantization.companions import companion_files
from oploom.quantization.compensation import quantize_matrices
from oploom.quantization.matrices import floats_of
from oploom.quantization.options import SEQUENCE_TOKENS, Recipe
from oploom.quantization.progress import Progress, silently
from oploom.quantization.sensitivity import measure_losses
from oploom.quantization.walk import Walk
from oploom.tensor import Tensor

_USUAL = Recipe()
# For padded rows, channels and whatever is no matrix.
_SIZE_MARGIN = 1.03


@dataclass(frozen=True, slots=True)
class QuantizeReport:
    """`bytes` and `bits_per_weight` are of the whole folder, and the rest of held-out text."""

    folder: str
    bytes: int
    bits_per_weight: float
    kl_divergence: float
    top1_agreement: float
    held_out_tokens: int


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    quant: str = _USUAL.quant,
    *,
    bits: float = _USUAL.bits,
    text: str | None = None,
    tokens: int = _USUAL.tokens,
    seed: int = _USUAL.seed,
    threads: int | None = None,
    revision: str | None = None,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Write a quantized copy of a model to a new folder, which `load` opens.

    Args:
        bits: the mean bits for each weight, scales included. Sensitive matrices get more.
        text: what to calibrate on; by default the model writes its own, chosen by `seed`.
        tokens: how many tokens to calibrate on.
        progress: `progress(items, description)` must yield the items of each phase of the work.
    """
    progress = progress or silently
    recipe, folder = Recipe(quant, bits, tokens, seed), _as_folder(output)
    if not isinstance(text, str | None):
        raise RequestError(f"text must be the text itself, not {reprlib.repr(text)}.")
    check_destination(folder)
    source = open_checkpoint(model, revision=revision, accept=_accept)
    decoder = build_decoder(source.config, {n: each.shape for n, each in source.weights.items()})
    weights = {name: source.weights[name] for name in decoder.weights}
    sizes = {name: math.prod(shape) for name, shape in decoder.weights.items()}
    files = companion_files(source)
    needed = sum(sizes.values()) * bits / 8 * _SIZE_MARGIN + sum(map(len, files.values()))
    check_destination(folder, int(needed))

    walk = Walk(decoder, threads)
    length = min(SEQUENCE_TOKENS, decoder.context)
    settings: dict[str, Any] = {"device": "cpu", "threads": threads, "context": length}
    with load(model, revision=revision, cache_tokens=AT_ONCE * length, **settings) as writer:
        sequences, held_out = calibration_sequences(writer, recipe, text, progress)
    with threadpool_limits(walk.threads, "blas"):
        losses = measure_losses(walk, weights, sequences, progress)
        widths = allocate(losses, {name: sizes[name] for names in losses for name in names}, bits)
        encoded = quantize_matrices(walk, weights, widths, sequences, progress)

    how = {"tokens": sum(map(len, sequences)), "text": "generated" if text is None else "given"}
    record = {"source": _origin(source), "recipe": asdict(recipe) | how}
    config = {key: value for key, value in source.config.items() if key != "gguf_file"}
    others = {name: Tensor(floats_of(weights[name])) for name in weights if name not in encoded}
    write_quantized(folder, config, record, {**encoded, **others}, files)
    del encoded

    with (
        load(folder, **settings) as result,
        load(model, quant="none", revision=revision, **settings) as original,
    ):
        quality = compare(result, original, progress(held_out, "Comparing with the original"))
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return QuantizeReport(
        folder=os.fspath(output),
        bytes=size,
        bits_per_weight=8 * size / sum(sizes.values()),
        kl_divergence=quality.kl_divergence,
        top1_agreement=quality.top1_agreement,
        held_out_tokens=quality.tokens,
    )


def _as_folder(output: object) -> Path:
    if not isinstance(output, str | os.PathLike) or output == "":
        raise RequestError(f"output must be the path of a folder, not {reprlib.repr(output)}.")
    return Path(os.path.expanduser(output)).absolute()  # noqa: PTH111 - Path's own can raise.


def _accept(config: Mapping[str, Any]) -> None:
    if is_quantized(config):
        raise RequestError("The model was already made by `oploom quantize`. Use its original.")
    family_for(config)


def _origin(source: Checkpoint) -> dict[str, str | None]:
    """What opens the same weights from any working folder, even after a repo's branch moves."""
    if os.path.lexists(path := os.path.expanduser(source.name)):  # noqa: PTH111
        # The file itself may be a link, whose name leads to its other parts.
        return {"name": str(Path(path).parent.resolve() / Path(path).name), "revision": None}
    parts = source.folder.parts
    return {"name": source.name, "revision": parts[len(parts) - parts[::-1].index("snapshots")]}
