"""Writes a quantized model's folder, whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import save_file

from oploom.errors import CheckpointError
from oploom.formats.layout import CONFIG, WEIGHTS
from oploom.formats.quantized import ENTRY, VERSION
from oploom.tensor import Array, Encoded, Tensor


def check_destination(folder: Path, size: int = 0) -> None:
    """Raise unless `size` bytes could be written there. Missing parents are made."""
    with _explained(folder):
        if os.path.lexists(folder) and not _is_replaceable(folder):
            raise CheckpointError(
                f"{folder} already exists, and is never overwritten. Name a new folder."
            )
        _new_sibling(folder).rmdir()
        free = shutil.disk_usage(folder.parent).free
    if free < size:
        raise CheckpointError(
            f"{folder} needs {size / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB free."
        )


def write_quantized(
    folder: Path,
    config: Mapping[str, Any],
    record: Mapping[str, Any],
    weights: Mapping[str, Tensor | Encoded],
    files: Mapping[str, bytes],
) -> None:
    """`record` says where the model came from and how, and `files` go beside it as they are."""
    tensors, matrices = _stored(weights)
    entry = {"version": VERSION, **record, "matrices": matrices}
    with _explained(folder):
        partial = _new_sibling(folder)
        try:
            for name, content in {**files, CONFIG: json_bytes({**config, ENTRY: entry})}.items():
                (partial / name).parent.mkdir(exist_ok=True)
                (partial / name).write_bytes(content)
            save_file(tensors, partial / WEIGHTS)
            shutil.copymode(partial / CONFIG, partial / WEIGHTS)  # The library makes it private.
            for path in (*partial.rglob("*"), partial):
                _sync(path)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
    _publish(partial, folder)


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _stored(weights: Mapping[str, Tensor | Encoded]) -> tuple[dict[str, Array], dict[str, Any]]:
    tensors, matrices = {}, {}
    shared: dict[int, str] = {}
    for name, weight in weights.items():
        if isinstance(weight, Tensor):
            tensors[name] = weight.numpy()
            continue
        assert isinstance(weight.data, Tensor) and weight.channels is not None
        channels = shared.setdefault(weight.channels.data_ptr, f"{name}.channels")
        tensors |= {name: weight.data.numpy(), channels: weight.channels.numpy()}
        matrices[name] = {"encoding": weight.encoding, "channels": channels}
    return tensors, matrices


def _is_replaceable(folder: Path) -> bool:
    """Whether it is an empty folder, whose place another can take."""
    is_plain = folder.is_dir() and not folder.is_symlink() and not os.path.ismount(folder)
    return is_plain and not any(folder.iterdir()) and not folder.samefile(".")


def _new_sibling(folder: Path) -> Path:
    sibling = folder.with_name(f"{folder.name}.partial-{secrets.token_hex(4)}")
    sibling.mkdir(parents=True)
    return sibling


def _publish(partial: Path, folder: Path) -> None:
    # Neither call can replace a file, or a folder that holds anything.
    try:
        with suppress(FileNotFoundError):
            folder.rmdir()
        partial.rename(folder)
    except OSError as error:
        raise CheckpointError(
            f"Cannot make {folder}: {error.strerror}. The finished model is in {partial}."
        ) from error
    _sync(folder.parent)


def _sync(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some file systems cannot do this for a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(f"Cannot write {folder}: {cause}.") from error
