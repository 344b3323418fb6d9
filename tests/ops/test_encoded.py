import gguf
import numpy as np
import pytest
from support.blocks import ROTATED, random_matrix

import oploom
from oploom import ops
from oploom.errors import TensorError
from oploom.ops.encoded import decode_rows, encode_rows
from oploom.ops.rotation import rotate, unrotate
from oploom.tensor import Encoded, PairedRows, Tensor
from oploom.tensor.encodings import BLOCK_SIZES, ENCODINGS

GGUF_TYPES = [name for name in BLOCK_SIZES if name not in ROTATED]


def decoded(weight):
    return np.asarray(oploom.run(ops.Copy(), weight, device="reference"))


def test_every_type_that_the_gguf_package_decodes_is_known():
    theirs = {kind.name: gguf.GGML_QUANT_SIZES[kind] for kind in gguf.quants._type_traits}
    del theirs["BF16"]
    assert {name: BLOCK_SIZES[name] for name in GGUF_TYPES} == theirs


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_blocks_decode_as_in_the_gguf_package(name):
    weight = random_matrix(name, 5, 512)
    expected = gguf.dequantize(weight.data.numpy(), gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(decoded(weight), expected)


@pytest.mark.parametrize("name", ROTATED)
@pytest.mark.parametrize("width", [64, 256, 960])
def test_rotated_rows_hold_what_was_written(name, width):
    rng, encoding = np.random.default_rng(0), ENCODINGS[name]
    codes = rng.integers(-encoding.codes.zero, encoding.codes.zero, (3, width))
    multipliers = rng.integers(-128, 128, (3, width // 32))
    scales = rng.integers(1, 100, (3, -(-width // 256))) / 64
    data = encode_rows(encoding, codes, multipliers, scales)
    expected = codes * multipliers.repeat(32, 1) * scales.repeat(256, 1)[:, :width]
    np.testing.assert_array_equal(decode_rows(encoding, data)[:, :width], expected)


@pytest.mark.parametrize("width", [1, 100, 576, 704, 2560])
def test_the_rotation_keeps_products_and_can_be_undone(width):
    rows = np.random.default_rng(0).standard_normal((4, width), np.float32)
    mixed = rotate(rows)
    np.testing.assert_allclose(mixed @ mixed.T, rows @ rows.T, rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(unrotate(mixed, width), rows, atol=1e-5)


def test_paired_rows_are_restored_within_each_head():
    stored = Tensor.copy(np.array([0, 2, 1, 3, 4, 6, 5, 7], np.float32))
    assert decoded(PairedRows(stored, heads=2)).tolist() == list(range(8))


@pytest.mark.parametrize(
    ("encoding", "width", "message"),
    [
        ("Q4_K", 576, "blocks of 256 weights, so none has 576"),
        ("Q4_0", 64, "rows of 36 bytes"),
        ("rot4", 32, "rows of 36 bytes"),
        ("Q9", 32, "Unknown encoding 'Q9'"),
    ],
)
def test_bytes_that_do_not_fit_their_encoding_are_refused(encoding, width, message):
    with pytest.raises(TensorError, match=message):
        decoded(Encoded(Tensor.copy(np.zeros((2, 18), np.uint8)), encoding, width))
