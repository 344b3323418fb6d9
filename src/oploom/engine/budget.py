"""Decides how much KV cache a model gets, and refuses one that cannot fit in memory."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from oploom.errors import OutOfMemoryError, RequestError
from oploom.host.resources import address_space_left, available_memory
from oploom.ops import PAGE_TOKENS

OVERHEAD_BYTES = 200_000_000
"""For the workspace, the kernels and the tokenizer."""

# Pages cost nothing until they are used, so there are enough for many requests at once.
_CONTEXTS = 64
_MOST_KEPT_BYTES = 2 << 30


@dataclass(frozen=True, slots=True)
class Budget:
    context: int
    pages: int
    kept_pages: int
    """How many may hold the prefixes of requests that have ended."""


@dataclass(frozen=True, slots=True)
class Wishes:
    """What the user asked for, if anything, and the model's own limit."""

    context: int | None
    cache_tokens: int | None
    longest: int
    is_draft: bool = False

    def __post_init__(self) -> None:
        context, cache = self.context, self.cache_tokens
        if context is not None and (type(context) is not int or not 1 <= context <= self.longest):
            raise RequestError(
                f"context must be from 1 to the model's {self.longest} tokens, not {context!r}."
            )
        if cache is not None and (type(cache) is not int or cache < (context or 1)):
            least = f"the context of {context}" if context else "1"
            raise RequestError(f"cache_tokens must be a number from {least} up, not {cache!r}.")


@dataclass(slots=True)
class Demand:
    """What a model takes of one memory. `free` is None for the host's."""

    place: str = "memory"
    free: int | None = None
    weight_bytes: int = 0
    page_bytes: int = 0

    def room(self) -> int:
        """The pages that fit beside the weights."""
        if self.free is None:
            # Half of a limited address space is left for the threads' stacks and heaps.
            available = min(available_memory(), address_space_left() // 2)
        else:
            available = max(self.free, 0)
        needed = self.weight_bytes + OVERHEAD_BYTES
        if available < needed + max(self.page_bytes, 1):
            remedy = "" if self.free is None else ', quant="int4" or a device map'
            raise OutOfMemoryError(
                f"The model needs {(needed + self.page_bytes) / 1e9:.2f} GB of {self.place}, but "
                f"{available / 1e9:.2f} GB is available. Free some, or use a smaller model{remedy}."
            )
        return (available - needed) // max(self.page_bytes, 1)


def plan_memory(demands: Collection[Demand], wishes: Wishes, is_roomy: bool) -> Budget:
    """`is_roomy` says that pages cost nothing until they are used, or that their room is known."""
    room = min(demand.room() for demand in demands)
    page_bytes = sum(demand.page_bytes for demand in demands)
    most_kept = _MOST_KEPT_BYTES // max(page_bytes, 1)
    if wishes.is_draft:
        # A reply that it has no room for merely goes without its guesses.
        wanted = _pages_for(wishes.cache_tokens or wishes.longest * (_CONTEXTS if is_roomy else 1))
        pages = max(1, min(room // 8, wanted))
        return Budget(min(wishes.longest, pages * PAGE_TOKENS), pages, most_kept // 4)
    for name, tokens in ("cache_tokens", wishes.cache_tokens), ("context", wishes.context):
        if tokens and _pages_for(tokens) > room:
            raise OutOfMemoryError(
                f"{name}={tokens} needs {_pages_for(tokens) * page_bytes / 1e9:.2f} GB beside the "
                f"weights, but there is room for only {room * PAGE_TOKENS} tokens. Lower {name}."
            )

    context = wishes.context or min(wishes.longest, wishes.cache_tokens or room * PAGE_TOKENS)
    if context < (wishes.context or wishes.longest):
        reason = "cache_tokens" if wishes.cache_tokens else "memory"
        logging.getLogger("oploom").warning(
            "The context is lowered from %d to %d tokens to fit in %s.",
            *(wishes.longest, context, reason),
        )
    least = _pages_for(wishes.cache_tokens or context)
    if wishes.cache_tokens or not is_roomy:
        return Budget(context, least, least)
    # Other programs need memory too, and more of it as time goes on.
    pages = max(least, min(room // 2, _pages_for(wishes.longest) * _CONTEXTS))
    is_on_host = any(demand.free is None and demand.page_bytes for demand in demands)
    return Budget(context, pages, max(least, min(room // 4, most_kept)) if is_on_host else pages)


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
