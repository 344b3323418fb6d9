"""Measure how far oploom, and llama.cpp on GGUF files, stray from float32 transformers.

python benchmarks/quality.py HuggingFaceTB/SmolLM2-135M-Instruct --text wikitext.txt \\
    --gguf 135M-Q8_0.gguf --keep quality-cache

All see the same windows of tokens, and every position counts. It needs the `test` extra, and
llama-cpp-python for --gguf (LLAMA_CPP_LIB_PATH points that at a llama.cpp build of your own).
A ratio is to llama.cpp on the same GGUF file, or else on the first.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import xxhash
from command_line import existing_file, new_parser, positive, progress, run
from numpy.typing import NDArray
from tables import markdown

from oploom.errors import OploomError
from oploom.host.resources import default_threads

WINDOW_TOKENS = 512

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Quality:
    kl_divergence: float
    top1_agreement: float
    perplexity: float


Result = tuple[str, Quality, Quality | None]
"""A label, its quality, and the one that it is compared with."""


class Reference:
    """The windows of a text and transformers' logits for them, in a folder that reruns reuse."""

    def __init__(self, model: str, text: str, windows: int, keep: Path) -> None:
        key = xxhash.xxh3_64_hexdigest(repr((model, text, windows, WINDOW_TOKENS)).encode())
        self.folder = keep / f"{Path(model).name}-{key}"
        self._windows_file = self.folder / "windows.json"
        if not self._windows_file.exists():
            self._compute(model, text, windows)
        self.windows: list[list[int]] = json.loads(self._windows_file.read_text())

    def logits(self, index: int) -> Logits:
        return np.asarray(np.load(self.folder / f"logits-{index}.npy"))

    def _compute(self, model: str, text: str, count: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        ids = AutoTokenizer.from_pretrained(model).encode(
            text, add_special_tokens=False, verbose=False
        )
        if len(ids) < count * WINDOW_TOKENS:
            raise OploomError(f"The text has {len(ids)} tokens, too few for {count} windows.")
        windows = torch.tensor(ids[: count * WINDOW_TOKENS]).view(count, WINDOW_TOKENS)
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.folder.mkdir(parents=True, exist_ok=True)
        with torch.inference_mode():
            for index, window in enumerate(windows):
                np.save(self.folder / f"logits-{index}.npy", network(window[None]).logits[0])
        self._windows_file.write_text(json.dumps(windows.tolist()))  # Last: it marks completion.


def score(reference: Reference, logits_of: Callable[[list[int]], Logits]) -> Quality:
    divergences, agreements, losses = [], [], []
    for index, window in enumerate(reference.windows):
        expected, found = log_softmax(reference.logits(index)), log_softmax(logits_of(window))
        divergences.append((np.exp(expected) * (expected - found)).sum(axis=-1))
        agreements.append(expected.argmax(axis=-1) == found.argmax(axis=-1))
        losses.append(-found[np.arange(len(window) - 1), window[1:]])
    return Quality(
        float(np.mean(divergences)), float(np.mean(agreements)), float(np.exp(np.mean(losses)))
    )


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    # In float32, rounding would be as large as the divergence of an unquantized model.
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def score_transformers(reference: Reference) -> Quality:
    return score(reference, lambda window: reference.logits(reference.windows.index(window)))


def score_llama_cpp(reference: Reference, gguf: Path) -> Quality:
    try:
        from llama_cpp import Llama
    except ImportError:
        raise OploomError("--gguf needs llama.cpp: pip install llama-cpp-python") from None

    llama = Llama(
        str(gguf),
        n_ctx=WINDOW_TOKENS,
        n_batch=WINDOW_TOKENS,
        n_threads_batch=default_threads(),
        logits_all=True,
        verbose=False,
    )

    def logits_of(window: list[int]) -> Logits:
        llama.reset()
        llama.eval(window)
        return np.asarray(llama.scores[: len(window)])

    return score(reference, logits_of)


def score_oploom(reference: Reference, model: str, quant: str) -> Quality:
    import oploom

    with oploom.load(model, quant=quant, device="cpu") as loaded:
        return score(reference, loaded.logits)


def kept(path: Path, compute: Callable[..., Quality], *arguments: Any) -> Quality:
    if not path.exists():
        path.write_text(json.dumps(asdict(compute(*arguments))))
    return Quality(**json.loads(path.read_text()))


def report(results: list[Result], corner: str) -> str:
    rows = []
    for label, quality, baseline in results:
        divergence = f"{quality.kl_divergence:.3g}"
        if baseline and baseline.kl_divergence and quality.kl_divergence:
            divergence += f" ({quality.kl_divergence / baseline.kl_divergence:.3g}x)"
        agreement, perplexity = f"{quality.top1_agreement:.2%}", f"{quality.perplexity:.3f}"
        rows.append([label, divergence, agreement, perplexity])
    return markdown([corner, "Mean KL divergence", "Top-1 agreement", "Perplexity"], rows)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("model", help="a Hugging Face repo id or a checkpoint folder")
    add("--text", type=existing_file, required=True, help="a UTF-8 file, read from its start")
    add("--windows", type=positive, default=8, help=f"of {WINDOW_TOKENS} tokens (default: 8)")
    add("--quant", nargs="*", default=["int8", "none"], help="for oploom (default: int8 none)")
    add("--gguf", nargs="+", type=existing_file, default=[], help="the same model, for both")
    add("--quantized", nargs="+", default=[], metavar="FOLDER", help="from `oploom quantize`")
    add("--keep", type=Path, metavar="FOLDER", help="keep all but oploom's results for reruns")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    try:
        text = options.text.read_text(encoding="utf-8")
    except UnicodeError:
        raise OploomError(f"{options.text} is not UTF-8 text.") from None
    results: list[Result] = []
    peers: list[Quality] = []

    def record(label: str, quality: Quality, baseline: Quality | None = None) -> None:
        results.append((label, quality, baseline))
        progress(f"{label}: KL divergence {quality.kl_divergence:.3g}")

    with TemporaryDirectory() as scratch:
        reference = Reference(options.model, text, options.windows, options.keep or Path(scratch))
        path = reference.folder / "transformers.json"
        record("transformers, float32", kept(path, score_transformers, reference))
        for gguf in options.gguf:
            path = reference.folder / f"{gguf.name}-{gguf.stat().st_mtime_ns}.json"
            peers.append(kept(path, score_llama_cpp, reference, gguf))
            record(f"llama.cpp, {gguf.name}", peers[-1])
            record(f"oploom, {gguf.name}", score_oploom(reference, str(gguf), "auto"), peers[-1])
        first = peers[0] if peers else None
        for quant in options.quant:
            record(f"oploom, {quant}", score_oploom(reference, options.model, quant), first)
        for folder in options.quantized:
            record(f"oploom, {folder}", score_oploom(reference, folder, "auto"), first)
    print(report(results, f"{options.windows} x {WINDOW_TOKENS} tokens"))


if __name__ == "__main__":
    run(main)
