"""The entries for every operator but linear layers and paged attention."""

from oploom.devices.cuda.launching import Entry

TABLE: dict[str, Entry] = {}
