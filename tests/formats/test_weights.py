import json
import os
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from support.checkpoints import save_tiny_llama
from support.files import cut_off, update_json

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats import open_checkpoint

INDEX = "model.safetensors.index.json"


def shards_of(folder):
    return sorted(folder.glob("*.safetensors"))


def weight_map_of(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


@pytest.mark.parametrize("max_shard_size", [None, "200KB"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_weights_are_those_that_torch_reads(tmp_path, dtype, max_shard_size):
    save_tiny_llama(tmp_path, dtype=dtype, max_shard_size=max_shard_size)
    assert (len(shards_of(tmp_path)) > 1) == (max_shard_size is not None)
    expected = {}
    for shard in shards_of(tmp_path):
        expected |= safetensors.torch.load_file(shard)

    weights = open_checkpoint(tmp_path).weights
    assert weights.keys() == expected.keys()
    for name, tensor in weights.items():
        assert tensor.dtype.name == dtype
        np.testing.assert_array_equal(np.asarray(tensor, np.float32), expected[name].float())


def test_weights_are_read_only_views(tiny_llama):
    array = np.asarray(open_checkpoint(tiny_llama).weights["lm_head.weight"])
    assert not array.flags.owndata
    assert not array.flags.writeable


def test_scalars_empty_tensors_and_an_unpadded_header_are_read(folder):
    header = json.dumps(
        {
            "scalar": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
            "empty": {"dtype": "F32", "shape": [0, 3], "data_offsets": [4, 4]},
        }
    ).encode()
    header += b" " * (1 - len(header) % 2)
    content = len(header).to_bytes(8, "little") + header + np.float32(1.5).tobytes()
    (folder / "model.safetensors").write_bytes(content)
    weights = open_checkpoint(folder).weights
    assert np.asarray(weights["scalar"]).tolist() == 1.5
    assert weights["empty"].shape == (0, 3)


@pytest.mark.parametrize("kept_bytes", [-100, -1, 200, 5, 0])
def test_a_cut_off_file_is_named_as_incomplete(folder, kept_bytes):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(CheckpointError, match=re.escape(f"{path} is incomplete")):
        open_checkpoint(folder)


def test_a_cut_off_or_missing_shard_is_named(sharded):
    shard = shards_of(sharded)[1]
    cut_off(shard, 100)
    with pytest.raises(CheckpointError, match=re.escape(f"{shard} is incomplete")):
        open_checkpoint(sharded)
    shard.unlink()
    with pytest.raises(CheckpointError, match=re.escape(f"{shard} is missing")):
        open_checkpoint(sharded)


def test_a_clone_without_git_lfs_says_how_to_get_the_weights(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        open_checkpoint(folder)


def test_float8_weights_are_refused(folder):
    weights = {"w": torch.zeros(4, dtype=torch.float8_e4m3fn)}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match="stores w as F8_E4M3"):
        open_checkpoint(folder)


def test_a_tensor_that_only_the_index_has_is_named(sharded):
    update_json(
        sharded / INDEX, weight_map=weight_map_of(sharded) | {"ghost": shards_of(sharded)[0].name}
    )
    with pytest.raises(CheckpointError, match="lacks ghost"):
        open_checkpoint(sharded)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_tensor_that_the_index_does_not_put_in_its_shard_is_named(sharded, is_repeated):
    first, *_, last = shards_of(sharded)
    name = min(safetensors.torch.load_file(first)) if is_repeated else "stray"
    tensors = safetensors.torch.load(last.read_bytes()) | {name: torch.zeros(1)}
    safetensors.torch.save_file(tensors, last)
    with pytest.raises(CheckpointError, match=f"{'repeats' if is_repeated else 'holds'} {name}"):
        open_checkpoint(sharded)


@pytest.mark.parametrize(
    "shard", ["../a.safetensors", "/a.safetensors", r"C:\a.safetensors", "a.bin", 3]
)
def test_an_index_names_only_safetensors_files_in_its_folder(sharded, shard):
    update_json(sharded / INDEX, weight_map={"w": shard})
    with pytest.raises(CheckpointError, match="inside the checkpoint's folder"):
        open_checkpoint(sharded)


def test_an_index_needs_a_weight_map(sharded):
    update_json(sharded / INDEX, weight_map={})
    with pytest.raises(CheckpointError, match="has no weight_map"):
        open_checkpoint(sharded)


@pytest.mark.parametrize("layout", ["folder", "sharded"])
def test_the_fingerprint_follows_the_weights(request, layout):
    folder = request.getfixturevalue(layout)
    before = open_checkpoint(folder).fingerprint
    assert open_checkpoint(folder).fingerprint == before

    # As `cp -p` would: other values, with the same name, size and modification time.
    path = shards_of(folder)[-1]
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The file clock ticks coarsely.
        path.touch()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_checkpoint(folder).fingerprint != before
