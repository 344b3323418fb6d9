"""The float16 cache and flash attention, against the float32 definition."""

import numpy as np
import pytest
from devices.test_paged_attention import Layer

from oploom.runtime.numpy_device import NumpyDevice
from oploom.testing.paged import check_paged


def test_the_conformance_suite_passes(cuda):
    assert check_paged(cuda, range(2)) == 2


@pytest.mark.parametrize("shape", [(6, 2, 64), (1, 1, 42, 9)], ids=str)
def test_prompts_decodes_and_their_mixtures_match_the_reference(cuda, shape):
    ours, reference = Layer(cuda, *shape), Layer(NumpyDevice(), *shape)
    ours.cache[...] = np.nan  # What an earlier request left must not matter.
    steps = [
        [(0, 0, 190), (1, 0, 9)],
        [(1, 9, 10), (0, 190, 257)],
        [(0, 257, 258)],
        [(0, 258, 261), (1, 10, 12)],  # Padded to six rows, as is the next step.
        [(1, 12, 15), (0, 261, 264)],
        [(0, 264, 265), (1, 15, 19)],
        [(i % 2, at + i // 2, at + i // 2 + 1) for i, at in enumerate([265, 19] * 5)],
    ]
    for chunks in steps:
        np.testing.assert_allclose(ours.step(*chunks), reference.step(*chunks), atol=4e-3)
