"""Check the CUDA device against the reference, then time it against the card's limits.

python benchmarks/gpu.py --json results.json

It needs no network and no model: the weights are seeded, in the shapes of Llama-3.2-1B and
Llama-3.1-8B. It needs the `cuda` extra, transformers, and a card with 48 GB for the larger model.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from command_line import new_parser, positive, progress, run
from gpu_checks import conformance
from tables import markdown
from workloads import WARM_UP_TOKENS, Workload

from oploom.devices import find_device
from oploom.errors import OploomError
from oploom.ops import PAGE_TOKENS
from oploom.testing.shapes import LLAMA_1B, LLAMA_8B

MODELS = {"1B": LLAMA_1B, "8B": LLAMA_8B}
DECODE = Workload("decode", 256)
WORKLOADS = [DECODE, Workload("batch", 128, streams=64), Workload("prefill", 4096)]
PEER = "transformers, compiled"


@dataclass(frozen=True)
class Figure:
    model: str
    engine: str
    work: str
    tokens_per_s: float
    share_of_limit: float | None


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", default=Path("gpu.json"), help="default: gpu.json")
    add("--models", nargs="*", choices=MODELS, default=list(MODELS), help="default: all")
    add("--quant", nargs="+", default=["none", "int4"], help="default: none int4")
    add("--rounds", type=positive, default=5, help="default: 5")
    add("--skip", nargs="+", choices=["conformance", "transformers"], default=[])
    options = parser.parse_args()
    if not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    return options


def share_of_limit(runner: Any, config: Any, work: Workload, seconds: float, limits: Any) -> float:
    if work.kind == "prefill":
        # A token attends to half of the prompt, with one product for scores and one for values.
        attention = 2 * work.tokens * config["hidden_size"] * config["num_hidden_layers"]
        # Only one token passes through most of the last layer.
        layers = config["num_hidden_layers"]
        operations = work.tokens * (runner.linear_ops_per_token + attention) * (layers - 1) / layers
        return float(operations / seconds / 1e9 / limits.bfloat16_gops)
    keys = work.streams * (work.untimed_prompt_tokens + work.tokens / 2)
    read = runner.weight_bytes + keys * runner.page_bytes / PAGE_TOKENS
    return float(read * work.tokens / seconds / 1e9 / limits.read_gb_per_s)


def time_models(options: argparse.Namespace, limits: Any) -> Iterator[Figure]:
    from seeded_models import CompiledTransformers, SeededOploom, seeded_checkpoint

    device = find_device("cuda")

    def seconds_of(engine: Any, work: Workload) -> float:
        engine.seconds(work, 1)  # Kernels compile, and graphs are captured.
        return median(engine.seconds(work, options.rounds))

    for name in options.models:
        checkpoint = seeded_checkpoint(MODELS[name], device)
        for quant in options.quant:
            with closing(SeededOploom(checkpoint, quant, device)) as engine:
                for work in WORKLOADS:
                    seconds = seconds_of(engine, work)
                    share = share_of_limit(engine.runner, MODELS[name], work, seconds, limits)
                    yield Figure(name, quant, str(work), work.total_tokens / seconds, share)
    if "1B" in options.models and "transformers" not in options.skip:
        peer = CompiledTransformers(
            MODELS["1B"], device.gpu.place, DECODE.tokens + 2 * WARM_UP_TOKENS
        )
        yield Figure("1B", PEER, str(DECODE), DECODE.tokens / seconds_of(peer, DECODE), None)


def report(figures: list[Figure]) -> str:
    unquantized = {(f.model, f.work): f.tokens_per_s for f in figures if f.engine == "none"}
    rows = []
    for each in figures:
        share = "" if each.share_of_limit is None else f"{each.share_of_limit:.0%}"
        base = unquantized.get((each.model, each.work))
        ratio = f"{each.tokens_per_s / base:.2f}x" if base and each.engine != "none" else ""
        rows.append([each.model, each.engine, each.work, f"{each.tokens_per_s:,.0f}", share, ratio])
    heads = ["Model", "quant or peer", "Work", "Tokens/s", "Share of the limit", "Against none"]
    return markdown(heads, rows)


def main() -> None:
    options, started = parse_arguments(), time.perf_counter()
    os.environ["OPLOOM_CACHE_GB"] = "0"  # Seeded weights are not worth keeping.
    gpu = find_device("cuda").gpu

    import torch
    import triton

    from oploom.devices.cuda.limits import measure_limits

    results: dict[str, Any] = {
        "card": gpu.name,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }

    def record(**more: Any) -> None:
        results.update(more, seconds=time.perf_counter() - started)
        options.json.write_text(json.dumps(results, indent=2))

    if "conformance" not in options.skip:
        record(conformance=(faults := conformance()))
        if failed := [name for name, fault in faults.items() if fault]:
            raise OploomError(f"These differ from the reference (see {options.json}): {failed}")
        progress(f"All {len(faults)} conformance checks pass.")
    limits, figures = measure_limits(find_device("cuda")), list[Figure]()
    for figure in time_models(options, limits):
        progress(str(figure))
        figures.append(figure)
        record(limits=asdict(limits), figures=[*map(asdict, figures)])

    peak = limits.bfloat16_gops / 1e3
    print(f"{gpu.name}: {limits.read_gb_per_s:,.0f} GB/s, {peak:,.0f} TFLOPS\n")
    print(report(figures))


if __name__ == "__main__":
    run(main)
