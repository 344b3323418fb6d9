"""Decides how much KV cache a model gets, and refuses one that cannot fit in memory."""

import logging
from dataclasses import dataclass

from oploom.errors import OutOfMemoryError, RequestError
from oploom.host.resources import address_space_left, available_memory
from oploom.ops import PAGE_TOKENS

OVERHEAD_BYTES = 200_000_000
"""For the workspace, the kernels and the tokenizer."""

# Pages cost nothing until they are used, so there are enough for several requests at once.
_CONTEXTS = 16


@dataclass(frozen=True, slots=True)
class Budget:
    context: int
    pages: int


def check_context(asked: int | None, longest: int) -> None:
    if asked is not None and (type(asked) is not int or not 1 <= asked <= longest):
        raise RequestError(
            f"context must be from 1 to the model's {longest} tokens, not {asked!r}."
        )


def plan_memory(
    weight_bytes: int, page_bytes: int, asked: int | None, longest: int, is_lazy: bool
) -> Budget:
    """`is_lazy` says that pages cost nothing until they are used."""
    # Half of a limited address space is left for the threads' stacks and heaps.
    available = min(available_memory(), address_space_left() // 2)
    room = (available - weight_bytes - OVERHEAD_BYTES) // max(page_bytes, 1)
    context = asked or longest
    needed = -(-context // PAGE_TOKENS)
    if room < 1:
        raise OutOfMemoryError(
            f"The model needs {(weight_bytes + OVERHEAD_BYTES + page_bytes) / 1e9:.2f} GB of "
            f"memory, but {available / 1e9:.2f} GB is available. Free some, or use a smaller model."
        )
    if room < needed:
        if asked:
            raise OutOfMemoryError(
                f"A context of {asked} tokens needs {needed * page_bytes / 1e9:.2f} GB beside the "
                f"weights, but there is room for only {room * PAGE_TOKENS} tokens. Lower context."
            )
        context = room * PAGE_TOKENS
        logging.getLogger("oploom").warning(
            "The context is lowered from %d to %d tokens to fit in memory.", longest, context
        )
    return Budget(context, min(room, -(-longest // PAGE_TOKENS) * _CONTEXTS if is_lazy else needed))
