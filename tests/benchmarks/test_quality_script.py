import sys

import numpy as np
import pytest
import quality
import torch
from support.checkpoints import CORPUS, transformers_logits

from oploom.errors import OploomError

TEXT = " ".join(CORPUS) * 12


def test_scores_match_torch(tiny_llama, tmp_path):
    reference = quality.Reference(str(tiny_llama), TEXT, 1, tmp_path)
    [window] = reference.windows
    exact = transformers_logits(tiny_llama, window)
    noisy = exact + np.random.default_rng(0).normal(0, 0.3, exact.shape).astype(np.float32)

    found = quality.score(reference, lambda _: noisy)

    theirs, ours = (torch.tensor(logits).double().log_softmax(-1) for logits in (exact, noisy))
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    loss = torch.nn.functional.nll_loss(ours[:-1], torch.tensor(window[1:]))
    assert found.kl_divergence == pytest.approx(divergence.item())
    assert found.perplexity == pytest.approx(loss.exp().item())
    assert found.top1_agreement == (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()


def test_a_kept_reference_serves_only_its_own_text(tiny_llama, tmp_path, monkeypatch):
    first = quality.Reference(str(tiny_llama), TEXT, 1, tmp_path)
    assert quality.Reference(str(tiny_llama), TEXT[9:], 1, tmp_path).windows != first.windows
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert quality.Reference(str(tiny_llama), TEXT, 1, tmp_path).windows == first.windows


def test_a_short_text_is_refused(tiny_llama, tmp_path):
    with pytest.raises(OploomError, match="too few for 2 windows"):
        quality.Reference(str(tiny_llama), "one two three", 2, tmp_path)


def test_oploom_is_scored_at_each_precision(tiny_llama, tmp_path, monkeypatch, capsys):
    text = tmp_path / "text.txt"
    text.write_text(TEXT)
    arguments = [str(tiny_llama), "--text", str(text), "--windows", "1"]
    monkeypatch.setattr("sys.argv", ["quality.py", *arguments])

    quality.main()

    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    divergences = {label: float(divergence) for label, divergence, *_ in rows}
    assert divergences["transformers, float32"] == 0
    assert divergences["oploom, none"] < divergences["oploom, int8"] < 0.01
