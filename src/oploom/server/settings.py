"""What an operator can set."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    hosts: Sequence[str] | None = ()
    """The names that a Host header may have beside loopback's own. None admits any."""
    origins: Sequence[str] = ()
    """The sites whose pages may call the server, beside its own. "*" admits any."""
    max_queue: int = 1024
    """The most replies that may be waiting or running."""
    drain_seconds: float = 30
    metrics: bool = True
