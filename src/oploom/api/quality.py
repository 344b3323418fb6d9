"""How well a model predicts a text, and how closely it follows a reference model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oploom.api.model import Model
from oploom.errors import GenerationError, RequestError
from oploom.text import Tokenizer

_LARGEST_EXPONENT = 709


@dataclass(frozen=True, slots=True)
class Quality:
    """Means over `tokens` predictions. `kl_divergence` is KL(reference || model), in nats."""

    tokens: int
    perplexity: float
    reference_perplexity: float
    kl_divergence: float
    top1_agreement: float


def split_windows(model: Model, token_ids: Sequence[int], window: int) -> list[list[int]]:
    """Pieces of at most `window` tokens, each opening with BOS if the model's prompts do."""
    opening = _opening(model.tokenizer)
    if list(token_ids[: len(opening)]) == opening:
        token_ids = token_ids[len(opening) :]
    stride = window - len(opening)
    pieces = ([*opening, *token_ids[i : i + stride]] for i in range(0, len(token_ids), stride))
    windows = [piece for piece in pieces if len(piece) > 1]
    if not windows:
        raise RequestError("The text is too short: there is no token in it to predict.")
    return windows


def compare(model: Model, reference: Model, windows: Iterable[Sequence[int]]) -> Quality:
    """Score every token of each window but its first."""
    tokens = agreed = 0
    loss = reference_loss = divergence = 0.0
    for window in windows:
        rows = model.stream_logits(window[:-1]), reference.stream_logits(window[:-1])
        for target, logits, reference_logits in zip(window[1:], *rows, strict=True):
            ours = _logprobs(logits, model)
            theirs = _logprobs(reference_logits, reference)
            tokens += 1
            loss -= float(ours[target])
            reference_loss -= float(theirs[target])
            # Not a dot product, whose BLAS threads would spin beside the model's own.
            divergence += float((np.exp(theirs) * (theirs - ours)).sum())
            agreed += int(logits.argmax() == reference_logits.argmax())
    return Quality(
        tokens,
        perplexity=_perplexity(loss / tokens),
        reference_perplexity=_perplexity(reference_loss / tokens),
        kl_divergence=divergence / tokens,
        top1_agreement=agreed / tokens,
    )


def _opening(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before a prompt. Some put a token after it as well."""
    prompt, plain = tokenizer.encode_prompt("a"), tokenizer.encode("a")
    return prompt[: prompt.index(plain[0])] if plain else []


def _logprobs(logits: NDArray[np.float32], source: Model) -> NDArray[np.float64]:
    if not math.isfinite(logits.max()):
        raise GenerationError(
            f"The logits of {source.name} hold NaN or infinity. Its weights may be damaged."
        )
    # Close models differ by less than float32 rounds a sum over the vocabulary.
    lowest = np.finfo(np.float32).min
    shifted: NDArray[np.float64] = np.maximum(logits.astype(np.float64) - logits.max(), lowest)
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _perplexity(mean_loss: float) -> float:
    # A ruined model still gets a number that a float, and so JSON, can hold.
    return math.exp(min(mean_loss, _LARGEST_EXPONENT))
