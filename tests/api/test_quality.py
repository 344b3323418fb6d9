"""Perplexity, KL divergence and agreement, against torch's own formulas."""

import pytest
import torch
from api.edits import BOS, add_bos_twice, spoil_embedding
from support.checkpoints import save_tiny_llama, transformers_logits
from torch.nn.functional import cross_entropy, kl_div

from oploom.api import load
from oploom.api.quality import compare, split_windows
from oploom.errors import GenerationError, RequestError


def test_the_figures_are_those_of_torch(tiny_llama, tmp_path):
    folders = tiny_llama, save_tiny_llama(tmp_path, rms_norm_eps=0.01)
    windows = [list(range(10, 70)), list(range(100, 117))]
    with load(folders[0], device="reference") as one, load(folders[1], device="reference") as other:
        quality = compare(one, other, windows)

    ours, theirs = (
        torch.cat([torch.tensor(transformers_logits(folder, window[:-1])) for window in windows])
        for folder in folders
    )
    targets = torch.tensor([token for window in windows for token in window[1:]])
    divergence = kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()
    assert quality.tokens == len(targets)
    assert quality.perplexity == pytest.approx(cross_entropy(ours, targets).exp().item(), rel=1e-4)
    expected = cross_entropy(theirs, targets).exp().item()
    assert quality.reference_perplexity == pytest.approx(expected, rel=1e-4)
    assert quality.kl_divergence == pytest.approx(divergence.item(), rel=1e-3)
    assert 0 < quality.top1_agreement == agreement < 1


def test_windows_leave_out_a_last_token_that_nothing_precedes(model):
    assert split_windows(model, [5, 6, 7, 8, 9], 3) == [[5, 6, 7], [8, 9]]
    assert split_windows(model, [5, 6, 7, 8], 3) == [[5, 6, 7]]
    with pytest.raises(RequestError, match="too short"):
        split_windows(model, [5], 3)


def test_each_window_opens_with_one_bos_if_prompts_do(folder):
    add_bos_twice(folder)
    with load(folder, device="reference") as model:
        for tokens in ([5, 6, 7], [BOS, 5, 6, 7]):
            assert split_windows(model, tokens, 3) == [[BOS, 5, 6], [BOS, 7]]


def test_nan_logits_name_their_model(model, folder):
    spoil_embedding(folder, 6)
    with load(folder, quant="none") as spoiled, pytest.raises(GenerationError) as error:
        compare(model, spoiled, [[5, 6, 7]])
    assert f"{folder} hold NaN" in str(error.value)
