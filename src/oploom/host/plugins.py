"""Loads the packages that extend oploom through its entry points."""

import logging

from oploom.host.locks import ForkSafeLock

GROUP = "oploom.plugins"

_lock = ForkSafeLock()
_started = False


def load_plugins() -> None:
    """Import each entry point once, and call it if it is a function."""
    global _started
    with _lock:
        if _started:
            return
        _started = True  # First, as a plug-in may build graphs while it loads.
        from importlib.metadata import entry_points

        for entry in entry_points(group=GROUP):
            try:
                if callable(plugin := entry.load()):
                    plugin()
            except Exception as error:  # One broken package must not stop every model.
                logging.getLogger("oploom").warning("Plug-in %s failed: %r", entry.name, error)
