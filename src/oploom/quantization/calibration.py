"""The sequences of tokens that a model is calibrated on."""

import logging
import random
from contextlib import ExitStack, closing, suppress

from oploom.api import Model
from oploom.api.quality import split_windows
from oploom.errors import OploomError, RequestError
from oploom.quantization.options import HELD_OUT_SEQUENCES, Recipe
from oploom.quantization.progress import Progress

AT_ONCE = 24
"""The sequences that the model writes together."""

_TOPICS = (
    *("ancient history", "astronomy", "cooking", "databases", "economics", "a famous person"),
    *("films", "football", "geography", "geometry", "law", "medicine", "modern wars", "music"),
    *("philosophy", "plants", "politics", "probability", "religion", "travel", "video games"),
)
_REQUESTS = (
    "Tell me some little-known facts about {}.",
    "Write a short story that involves {}.",
    "Write a Python program that has to do with {}, and explain it.",
    "Pose a problem with numbers about {}, and solve it step by step.",
    "Give me detailed JSON data about {}.",
    "I know nothing of {}. What should I learn first, and why?",
    "Write about {} in Spanish, then in German and Chinese.",
)
_CHAT_EVERY = 4
# Whatever the checkpoint's own defaults, text is drawn from the model's whole distribution.
_SAMPLING = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "ignore_eos": True,
    "speculate": False,
}


def calibration_sequences(
    model: Model, recipe: Recipe, text: str | None, progress: Progress
) -> tuple[list[list[int]], list[list[int]]]:
    """Sequences as long as the model's context: those to calibrate on, and some held out."""
    count = -(-recipe.tokens // model.context)
    if text is None:
        sequences = _generate(model, count + HELD_OUT_SEQUENCES, recipe.seed, progress)
        return sequences[:count], sequences[count:]

    token_ids = model.tokenize(text[: recipe.most_characters])
    if len(token_ids) < 2 * model.context:
        raise RequestError(
            f"The text has {len(token_ids)} tokens, and calibration needs at least "
            f"{2 * model.context}. Give a longer text, or none to have the model write its own."
        )
    windows = split_windows(model, token_ids, model.context)[: count + HELD_OUT_SEQUENCES]
    # Of a text that is too short, an eighth is held out.
    kept = min(count, len(windows) - min(HELD_OUT_SEQUENCES, -(-len(windows) // 8)))
    if kept < count:
        logging.getLogger("oploom").warning(
            "The text leaves only %d tokens to calibrate on. A longer one gives a better model.",
            kept * model.context,
        )
    return windows[:kept], windows[kept:]


def _generate(model: Model, count: int, seed: int, progress: Progress) -> list[list[int]]:
    """Replies to requests, and texts that start from a random token."""
    chance, length = random.Random(seed), model.context
    with ExitStack() as stack:
        streams = []
        for number in range(count):
            prompt = _prompt(model, chance, number % _CHAT_EVERY == 1)[: length - 1]
            own = {"max_tokens": length - len(prompt), "seed": chance.getrandbits(32)}
            streams.append(stack.enter_context(closing(model.stream(prompt, **own, **_SAMPLING))))
        sequences = []
        for number, stream in enumerate(progress(streams, "Writing calibration text")):
            for each in streams[number : number + AT_ONCE]:
                each.start()
            sequences.append(stream.prompt_token_ids + stream.result().token_ids)
        return sequences


def _prompt(model: Model, chance: random.Random, is_chat: bool) -> list[int]:
    if is_chat:
        request = chance.choice(_REQUESTS).format(chance.choice(_TOPICS))
        with suppress(OploomError):  # A base model has no template.
            return model.encode([{"role": "user", "content": request}])
    token = chance.randrange(min(model.vocab_size, model.tokenizer.vocab_size))
    return model.encode(model.detokenize([token]) or "The")
