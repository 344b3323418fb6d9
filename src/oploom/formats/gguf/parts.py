"""The files of a model that may be split. The first holds the metadata."""

from pathlib import Path

from oploom.errors import CheckpointError
from oploom.formats.gguf.filenames import part_names
from oploom.formats.gguf.header import Header, read_header


def read_parts(path: Path) -> list[Header]:
    """From the path of any part."""
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):  # Merging parts leaves a count of 0.
        return [given]
    names = part_names(path.name)
    if len(names) != count or path.name not in names:
        raise CheckpointError(
            f"{path} is one of {count!r:.20} parts, and the others cannot be found from its name. "
            "The names of parts end as in -00001-of-00002.gguf."
        )
    parts = [given if name == path.name else read_header(path.with_name(name)) for name in names]
    total = sum(len(part.tensors) for part in parts)
    for number, part in enumerate(parts):
        wanted = {"split.no": number, "split.count": count, "split.tensors.count": total}
        for key, value in wanted.items():
            if (found := part.metadata.get(key)) != value:
                raise CheckpointError(
                    f"{part.path} does not fit the other parts: {key} is {found!r:.20}, "
                    f"not {value}. Download all the parts of one model again."
                )
    return parts
