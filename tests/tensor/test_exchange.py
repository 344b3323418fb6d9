"""Tensors go to and from NumPy and PyTorch without a copy."""

import weakref

import numpy as np
import pytest
import torch

import oploom
from oploom import Tensor, TensorError, ops

NUMPY_DTYPES = ["float32", "float16", "uint8", "int64", "bool"]
every_dtype = pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, "bfloat16"])
every_shape = pytest.mark.parametrize("shape", [(2, 3), ()])


def counting(shape, dtype):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


@every_dtype
@every_shape
def test_numpy_sees_the_same_memory(shape, dtype):
    tensor = Tensor.copy(counting(shape, dtype))
    for view in (np.asarray(tensor), np.asarray(tensor, copy=False), tensor.numpy()):
        assert (view.ctypes.data, view.flags.writeable) == (tensor.data_ptr, True)
        np.testing.assert_array_equal(view, counting(shape, dtype), strict=True)
    assert np.array(tensor).ctypes.data != tensor.data_ptr


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_numpy_takes_dlpack_too(dtype):
    tensor = Tensor.copy(counting((2, 3), dtype))
    view = np.from_dlpack(tensor)
    assert (view.ctypes.data, view.dtype) == (tensor.data_ptr, tensor.dtype)


@every_dtype
@every_shape
def test_pytorch_sees_the_same_memory_both_ways(shape, dtype):
    tensor = Tensor.copy(counting(shape, dtype))
    # With no arguments, the capsule is of DLPack's older kind.
    for theirs in (torch.from_dlpack(tensor), torch.from_dlpack(tensor.__dlpack__())):
        assert (theirs.data_ptr(), theirs.dtype) == (tensor.data_ptr, getattr(torch, dtype))
        assert theirs.float().tolist() == counting(shape, dtype).astype(float).tolist()
    back = Tensor.share(theirs)
    assert (back.data_ptr, back.type) == (tensor.data_ptr, tensor.type)


@every_dtype
def test_empty_tensors_are_exchanged(dtype):
    tensor = Tensor.share(torch.empty(0, 3, dtype=getattr(torch, dtype)))
    assert (np.asarray(tensor).shape, str(tensor.dtype)) == ((0, 3), dtype)
    assert torch.from_dlpack(tensor).shape == (0, 3)


@pytest.mark.parametrize("export", [np.asarray, torch.from_dlpack])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
class TestViews:
    def test_reserved_room_shows_as_strides(self, export, dtype):
        tensor = Tensor.copy(counting((2, 3), dtype)).reserve(8)
        export(tensor)[1, 2] = 0
        assert tensor.numpy().astype(int).tolist() == [[1, 2, 3], [4, 5, 0]]

    def test_a_view_keeps_the_memory_that_its_tensor_lets_go(self, export, dtype):
        source = counting((2, 3), dtype)
        tensor, alive = Tensor.share(source), weakref.ref(source)
        view = export(tensor)
        tensor.reserve(8)
        del source
        assert alive() is not None
        assert float(view[1, 2]) == 6
        del view
        assert alive() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorchs_memory_lives_as_long_as_the_tensor(dtype):
    memory = np.zeros(8, np.uint8)
    tensor, alive = Tensor.share(torch.from_numpy(memory).view(dtype)), weakref.ref(memory)
    del memory
    assert alive() is not None
    del tensor
    assert alive() is None


def test_an_operator_changes_a_pytorch_tensor_in_place():
    a = torch.ones(5, dtype=torch.bfloat16)
    oploom.run(ops.AddTo(2), a, torch.nn.Parameter(torch.ones(5)), device="cpu")
    assert a.tolist() == [3] * 5


def test_a_strided_pytorch_tensor_is_copied_but_not_shared():
    strided = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    assert Tensor.copy(strided).numpy().astype(int).tolist() == strided.tolist()
    with pytest.raises(TensorError, match="contiguous"):
        Tensor.share(strided)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="meta"),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.ones(2, dtype=torch.complex64),
        lambda: torch.ones(2).to(torch.float8_e4m3fn),
    ],
)
def test_what_cannot_be_shared_is_refused(make):
    with pytest.raises(TensorError):
        Tensor.share(make())
