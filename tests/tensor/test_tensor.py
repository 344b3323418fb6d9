"""Tensors, lists of them and their types."""

import array
import ctypes
import weakref

import numpy as np
import pytest

from oploom import DeviceError, Dim, Layout, Tensor, TensorError, TensorList, TensorType
from oploom.runtime import Device
from oploom.tensor import BFLOAT16

both_constructors = pytest.mark.parametrize(
    "make", [Tensor.copy, Tensor.share], ids=["copy", "share"]
)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def assert_holds(tensor, expected):
    np.testing.assert_array_equal(np.asarray(tensor), expected, strict=True)


class Remote(Device):
    type, has_host_memory = "remote", False

    def __init__(self):
        self.blocks = {}

    def allocate_bytes(self, size):
        block = np.empty(size, np.uint8)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self.blocks[address]

    def copy_from_host(self, address, data):
        self.blocks[address][:] = data

    def copy_to_host(self, data, address):
        data[:] = self.blocks[address]


def test_a_copy_is_independent_and_writable():
    source = counting(2, 3)
    tensor = Tensor.copy(np.broadcast_to(source.T, (3, 2)))
    source[:] = -1
    assert_holds(tensor, counting(2, 3).T)
    assert np.asarray(tensor).flags.writeable


def test_sharing_aliases_the_buffer_and_keeps_it_alive():
    source = counting(2, 3)
    tensor, alive = Tensor.share(source), weakref.ref(source)
    assert tensor.data_ptr == source.ctypes.data
    ctypes.c_float.from_address(tensor.data_ptr).value = 7
    assert source[0, 0] == 7
    del source
    assert alive() is not None
    del tensor
    assert alive() is None


def test_a_copy_into_a_tensor_spares_the_buffer_that_it_shared():
    source, tensor = counting(4), Tensor()
    assert tensor.share(source) is tensor
    assert tensor.copy(-counting(4)) is tensor
    assert_holds(source, counting(4))
    assert_holds(tensor, -counting(4))


@both_constructors
@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, lambda raw: array.array("B", raw)])
def test_raw_bytes_take_a_shape_and_a_dtype(make, kind):
    raw = kind(counting(7).tobytes())
    assert_holds(make(raw, (2, 3), "float32"), counting(2, 3))
    assert_holds(make(raw, dtype=np.float32), counting(7))
    assert_holds(make(raw, (), "float32"), np.zeros((), np.float32))
    assert make(raw, (0, 5), "bfloat16").shape == (0, 5)


def test_a_shared_buffer_keeps_its_access():
    raw = bytearray(4)
    np.asarray(Tensor.share(raw, (2, 2), "uint8"))[1, 0] = 9
    assert raw == b"\0\0\t\0"
    assert not np.asarray(Tensor.share(bytes(raw))).flags.writeable


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, BFLOAT16])
def test_python_numbers_are_converted_to_the_dtype(dtype):
    assert_holds(Tensor.copy([[0, 1.0], [2, 3]], dtype=dtype), counting(2, 2).astype(dtype))


@both_constructors
def test_text_is_one_char_for_each_byte(make):
    for tensor in (make("café"), make("café".encode(), (5,), "char")):
        assert (tensor.shape, tensor.dtype, tensor.nbytes) == ((5,), np.dtype("S1"), 5)
        assert np.asarray(tensor).tobytes().decode() == "café"


@both_constructors
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([None], "needs data"),
        ([None, (2,), "float32"], "needs data"),
        ([bytes(7), (2,), "float32"], "8 bytes; the buffer has 7"),
        ([bytes(7), None, "float32"], "whole number"),
        ([counting(4), (5,)], "20 bytes; the buffer has 16"),
        ([bytes(8), (1 << 62, 4), "uint8"], "the buffer has 8"),
        ([bytes(8), (2,), "float33"], "Unknown dtype"),
        ([bytes(8), (1,), "complex64"], "cannot hold"),
        ([bytes(8), (2,), ">f4"], "cannot hold"),
        ([bytes(8), (-1, 2), "uint8"], "not a shape"),
        ([bytes(8), (-2, -2), "uint8"], "not a shape"),
        ([bytes(8), (2.0,), "uint8"], "not a shape"),
        ([np.ones(2), None, "float32"], "astype"),
        ([[300], None, "uint8"], "Cannot make uint8"),
        ([[[1], [1, 2]]], "Cannot make"),
        ([object()], "cannot hold"),
    ],
)
def test_bad_data_is_refused(make, arguments, cause):
    with pytest.raises(TensorError, match=cause):
        make(*arguments)


def test_a_refused_share_leaves_the_tensor_as_it_was():
    tensor = Tensor.copy(counting(3))
    with pytest.raises(TensorError, match="contiguous"):
        tensor.share(counting(2, 3).T)
    assert_holds(tensor, counting(3))


def test_a_layout_only_relabels():
    tensor = Tensor.copy(counting(1, 2, 4, 3))
    assert tensor.layout is Layout.PLAIN
    tensor.layout = Layout.NHWC
    assert_holds(tensor, counting(1, 2, 4, 3))
    with pytest.raises(TensorError, match=r"Layout\.NCHW"):
        tensor.layout = "NCHW"
    assert tensor.reserve(5).to(Remote()).layout is Layout.NHWC


def test_reserving_keeps_the_values_and_never_shrinks():
    tensor = Tensor.copy(counting(2, 3)).reserve(8).reserve(4, axis=0)
    address = tensor.data_ptr
    assert tensor.reserve((1, 5)).capacity == (4, 8)
    assert (tensor.data_ptr, tensor.nbytes, tensor.memory_bytes) == (address, 24, 128)
    assert_holds(tensor, counting(2, 3))


def test_an_empty_tensor_takes_the_rank_of_its_room():
    tensor = Tensor().reserve((2, 8, 4), axis=1)
    assert (tensor.shape, tensor.capacity) == ((2, 0, 4), (2, 8, 4))


@pytest.mark.parametrize(
    "arguments", [[-1], [2.5], [4, 2], [4, "x"], [4, 1.0], [(4, 4, 4)], [None]]
)
def test_a_bad_reservation_is_refused(arguments):
    tensor = Tensor.copy(counting(2, 3))
    with pytest.raises(TensorError):
        tensor.reserve(*arguments)
    assert tensor.capacity == (2, 3)


def test_a_move_keeps_values_and_room_and_frees_the_old_storage():
    device, tensor = Remote(), Tensor.copy(counting(2, 3)).reserve(5)
    assert tensor.to(device).reserve(6).device is device
    assert list(device.blocks) == [tensor.data_ptr]
    with pytest.raises(DeviceError, match="is on remote"):
        np.asarray(tensor)
    assert (tensor.to("cpu").capacity, device.blocks) == ((2, 6), {})
    assert_holds(tensor, counting(2, 3))


def test_a_pinned_tensor_stays_on_the_host():
    tensor = Tensor.copy(counting(3))
    tensor.pinned = True
    with pytest.raises(DeviceError, match="pinned"):
        tensor.to(Remote())


def test_a_list_starts_with_empty_tensors_of_their_own():
    tensors = TensorList(2)
    assert (len(tensors), len(TensorList(0))) == (2, 0)
    tensors[0].copy(np.ones((1, 2, 2, 3), np.uint8)).layout = Layout.NHWC
    described = [(each.shape, each.dtype, each.layout) for each in tensors]
    assert described == [((1, 2, 2, 3), np.uint8, Layout.NHWC), ((0,), np.float32, Layout.PLAIN)]
    for outside in (2, -3):
        with pytest.raises(IndexError):
            tensors[outside]


def test_a_list_holds_the_given_tensors_and_shares_arrays():
    tensor, values = Tensor(), counting(3)
    tensors = TensorList([tensor, values])
    assert tensors[0] is tensor
    assert tensors[1].data_ptr == values.ctypes.data


@pytest.mark.parametrize("given", [-1, 1.5, None, [None], Tensor()])
def test_a_list_refuses_anything_else(given):
    with pytest.raises(TensorError):
        TensorList(given)


def test_a_type_may_be_spelled_as_numpy_allows():
    plain = TensorType((2, 3), np.dtype(np.float32))
    for spelled in (TensorType([2, np.int64(3)], "float32"), TensorType((2, 3), np.float32)):
        assert (hash(spelled), repr(spelled), spelled.nbytes) == (hash(plain), repr(plain), 24)


@pytest.mark.parametrize("shape", [(2, -1), (2.0,), (2, Dim("n", 4)), 3, None])
def test_a_type_refuses_what_is_no_shape(shape):
    with pytest.raises(TensorError, match="not a shape"):
        TensorType(shape, "float32")


@pytest.mark.parametrize("limit", [0, -1, 2.5, None])
def test_a_dim_needs_a_positive_limit(limit):
    with pytest.raises(TensorError, match="limit"):
        Dim("n", limit)
