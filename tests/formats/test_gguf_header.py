"""The GGUF container against the gguf package, and the damage that it must notice."""

import re
import struct
import time

import gguf
import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType
from support.files import cut_off
from support.gguf_files import Type, gguf_keys, write_gguf

from oploom.api.loading import tokenizer_of
from oploom.engine.options import OptionDefaults
from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats import open_checkpoint
from oploom.formats.gguf.header import read_header
from oploom.formats.gguf.tensors import TYPE_NAMES, map_tensors
from oploom.models import build_decoder
from oploom.tensor.encodings import BLOCK_SIZES

QUANTIZED = [kind for kind in Type if kind.name in BLOCK_SIZES]
NORM = b"blk.1.ffn_norm.weight"
# From the end of a vector's name.
AXES, SIZE, TYPE, OFFSET = 0, 4, 12, 16


def patch(path, after, skip, code, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", content, content.index(after) + len(after) + skip, *values)
    path.write_bytes(content)


def refused(path, message, error=CheckpointError):
    return pytest.raises(error, match=f"{re.escape(str(path))}.*{message}")


def test_every_kind_of_value_reads_as_the_package_reads_it(tmp_path):
    samples = {"FLOAT": [-1.5, 0.1], "UINT": [200, 0], "INT": [-7, 9], "BOOL": [True, False]}
    samples["STRING"] = ["naïve 日本", "", "\0"]
    keys = {}
    for kind in set(GGUFValueType) - {GGUFValueType.ARRAY}:
        values = samples[kind.name.rstrip("0123456789")]
        keys[f"one.{kind.name}"] = GGUFValue(values[0], kind)
        keys[f"many.{kind.name}"] = GGUFValue(values, GGUFValueType.ARRAY, kind)
    path = write_gguf(tmp_path / "m.gguf", keys)
    metadata, fields = read_header(path).metadata, gguf.GGUFReader(path).fields
    assert metadata.keys() == {"general.architecture", *keys}
    for key, value in metadata.items():
        plain = list(value) if key.startswith("many") else value
        assert repr(plain) == repr(fields[key].contents())
    strings, expected = metadata["many.STRING"], samples["STRING"]
    assert (strings[0], strings[-1], strings[::-2]) == (expected[0], expected[-1], expected[::-2])


@pytest.mark.parametrize(("version", "alignment"), [(3, 32), (2, 8), (3, 4096)])
def test_tensors_of_every_type_are_views_of_the_file(tmp_path, version, alignment):
    rng = np.random.default_rng(0)
    tensors = {}
    for kind in (Type.F32, Type.F16, Type.BF16, *QUANTIZED):
        shape = gguf.quant_shape_to_byte_shape((3, 512), kind)
        tensors[kind.name] = rng.integers(0, 256, shape, np.uint8), kind
    path = write_gguf(tmp_path / "m.gguf", {"general.alignment": alignment}, tensors)
    patch(path, b"GGUF", 0, "I", version)
    header = read_header(path)
    mapped = map_tensors([header])
    assert mapped.keys() == tensors.keys()
    for name, (data, kind) in tensors.items():
        assert mapped[name].shape == (3, 512)
        if kind in QUANTIZED:
            assert mapped[name].encoding == name
        view = (mapped[name].data if kind in QUANTIZED else mapped[name]).numpy()
        assert view.tobytes() == data.tobytes()
        assert np.shares_memory(view, np.frombuffer(header.memory, np.uint8))
    dtypes = [mapped[name].dtype.name for name in ("F32", "F16", "BF16")]
    assert dtypes == ["float32", "float16", "bfloat16"]


def test_types_have_the_numbers_that_the_package_gives_them():
    assert all(Type(number).name == name for number, name in TYPE_NAMES.items())
    assert {name for name in BLOCK_SIZES if not name.startswith("rot")} <= {*TYPE_NAMES.values()}


def test_a_huge_vocabulary_opens_quickly(convert):
    path = convert(keys={"tokenizer.ggml.tokens": ["TOKENS"], "tokenizer.ggml.merges": ["MERGES"]})
    content = path.read_bytes()
    # The package's writer is too slow for these. Each grows the header by a multiple of 32 bytes.
    for text, count in (b"TOKENS", 262_145), (b"MERGES", 500_001):
        entry = struct.pack("<Q", len(text)) + text
        content = content.replace(
            struct.pack("<Q", 1) + entry, struct.pack("<Q", count) + entry * count
        )
    path.write_bytes(content)
    start = time.process_time()
    metadata = open_checkpoint(path).metadata
    assert time.process_time() - start < 1
    assert metadata["tokenizer.ggml.merges"][500_000] == "MERGES"


@pytest.mark.parametrize("matrix_type", ["F32", "BF16"])
def test_a_file_without_its_last_100_bytes_is_incomplete(convert, matrix_type):
    cut_off(path := convert(matrix_type=matrix_type), 100)
    with refused(path, "is incomplete"):
        open_checkpoint(path)


def test_a_file_cut_anywhere_in_its_header_is_incomplete(convert):
    content = (path := convert()).read_bytes()
    for length in [*range(40), *range(40, gguf.GGUFReader(path).data_offset + 97, 97)]:
        path.write_bytes(content[:length])
        with refused(path, "is incomplete"):
            open_checkpoint(path)


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "message"),
    [
        (b"", 0, "4s", b"ggjt", "not a GGUF file"),
        (b"GGUF", 0, "I", 1, "version 1"),
        (b"GGUF", 0, "I", 4, "version 4"),
        (b"GGUF", 4, "Q", 1 << 60, "claims .* tensors"),
        (b"GGUF", 12, "Q", 1 << 40, "claims .* keys"),
        (b"GGUF", 20, "Q", 1 << 33, "claims .* bytes in a name"),
        (b"general.architecture", 0, "I", 13, "unknown value type 13"),
        (b"general.architecture", 4, "Q", 1 << 63, "claims .* bytes in general.architecture"),
        (b"general.architectur", 0, "c", b"\x1b", r"\\x1b"),
        (b"llama.rope.freq_base", -20, "20s", b"general.architecture", "key .* twice"),
        (b"general.alignment", 4, "I", 0, "alignment must be a power of two"),
        (b"general.alignment", 4, "I", 48, "alignment must be a power of two"),
        (b"ggml.tokens", 4, "I", 9, "nests arrays in tokenizer.ggml.tokens"),
        (b"ggml.tokens", 8, "Q", 1 << 31, "claims .* elements in tokenizer.ggml.tokens"),
        (b"ggml.tokens", 16, "Q", (1 << 64) - 1, "past the end"),
        (b"ggml.token_type", 8, "Q", 1 << 21, "past the end"),
        (NORM, AXES, "I", 1 << 30, "axes for blk.1.ffn_norm"),
        (NORM, SIZE, "Q", 0, r"cannot be F32 of shape \[0\]"),
        (NORM, SIZE, "Q", 1 << 62, "cannot be F32 of shape"),
        (NORM, SIZE, "Q", 200, "overlaps blk.1.ffn_norm"),
        (NORM, TYPE, "I", 99, "blk.1.ffn_norm.weight as the unknown type 99"),
        (NORM, TYPE, "I", Type.I32, "as I32, which is not supported"),
        (b"blk.0.attn_q.weight", TYPE + 8, "I", Type.Q4_K, r"Q4_K of shape \[96, 96\]"),
        (NORM, OFFSET, "Q", 4, "not aligned"),
        (NORM, OFFSET, "Q", 64, "overlaps"),
        (NORM, OFFSET, "Q", 1 << 63, "ends at byte"),
        (b"blk.1.ffn_norm", -10, "c", b"0", "repeats the tensor blk.0.ffn_norm.weight"),
    ],
)
def test_a_wrong_field_is_named(convert, after, skip, code, value, message):
    path = convert(keys={"general.alignment": 32})
    patch(path, after, skip, code, value)
    with refused(path, message):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("after", "skip", "claim"),
    [(b"GGUF", 12, 30_000), (b"list", 8, 1 << 22), (b"list", 8, 1 << 26), (b"list", 16, 1 << 29)],
)
def test_a_large_file_of_zeros_cannot_keep_the_reader_busy(tmp_path, after, skip, claim):
    path = write_gguf(tmp_path / "m.gguf", {"list": ["a"]})
    patch(path, after, skip, "Q", claim)
    with path.open("ab") as file:
        file.truncate(1 << 30)
    start = time.process_time()
    with refused(path, ""):
        open_checkpoint(path)
    assert time.process_time() - start < 3


def test_a_big_endian_file_is_named(convert):
    path = convert(endianess=gguf.GGUFEndian.BIG)
    with refused(path, "big-endian", UnsupportedModelError):
        open_checkpoint(path)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (path := tmp_path / "m.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    with refused(path, "git lfs pull"):
        open_checkpoint(path)


def test_a_vocabulary_alone_is_no_model(tiny_llama, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", gguf_keys(tiny_llama))
    with refused(path, "not a whole model"):
        open_checkpoint(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [600, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_mutated_header_is_read_or_refused_by_name(convert, count):
    path = convert(
        keys={"general.sampling.temp": 0.6, "general.alignment": 32, "llama.vocab_size": 331},
        tensors={
            "rope_freqs.weight": np.ones(8, np.float32),
            "blk.0.attn_q.weight": (np.zeros((96, 54), np.uint8), Type.Q4_0),
        },
    )
    header = path.read_bytes()[: gguf.GGUFReader(path).data_offset]
    # Most of the header is the vocabulary, but most of its structure lies just after names.
    name_ends = [match.end() for match in re.finditer(rb"[a-z]+\.[\w.]+", header)]
    rng, opened = np.random.default_rng(0), 0
    for _ in range(count):
        mutated = bytearray(header)
        for _ in range(rng.integers(1, 3)):
            place = rng.choice(name_ends) + rng.integers(-2, 24)
            place = (place if rng.random() < 0.8 else rng.integers(len(header))) % len(header)
            mutated[place] = rng.choice([0, 255, rng.integers(13), rng.integers(256)])
        with path.open("r+b") as file:
            file.write(mutated)
        try:
            checkpoint = open_checkpoint(path)
            shapes = {name: weight.shape for name, weight in checkpoint.weights.items()}
            build_decoder(checkpoint.config, shapes)
            tokenizer_of(checkpoint)
            OptionDefaults(checkpoint.generation_config)
            opened += 1
        except CheckpointError as error:
            assert str(path) in str(error) or "generation config" in str(error)
    assert 0 < opened < count / 2
