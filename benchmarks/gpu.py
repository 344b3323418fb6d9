"""Check the CUDA device against the reference, then time it against the card's limits.

python benchmarks/gpu.py --json results.json

It needs no network and no model: the weights are seeded, in the shapes of Llama-3.2-1B and
Llama-3.1-8B. It needs the `cuda` extra, transformers, and a card with 32 GB for the larger model.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from command_line import new_parser, positive, progress, run
from tables import markdown
from workloads import Workload

from oploom import testing
from oploom.devices import find_device
from oploom.errors import OploomError
from oploom.host.resources import default_threads
from oploom.ops import PAGE_TOKENS
from oploom.testing.paged import check_paged
from oploom.testing.shapes import LLAMA_1B, LLAMA_8B

MODELS = {"1B": LLAMA_1B, "8B": LLAMA_8B}
DECODE = Workload("decode", 256)
WORKLOADS = [DECODE, Workload("batch", 128, streams=64), Workload("prefill", 4096)]
SEEDS = range(6)
PAGED = "CacheWrite and PagedAttention"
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


def conform(name: str) -> str:
    """What went wrong with an operator, if anything."""
    try:
        uses = (
            check_paged("cuda", SEEDS)
            if name == PAGED
            else testing.check_operator("cuda", name, SEEDS)
        )
    except AssertionError as error:
        return str(error)
    return "" if uses == len(SEEDS) else f"The device declined {len(SEEDS) - uses} of its uses."


def conformance() -> dict[str, str]:
    names = [*testing.OPERATORS, PAGED]
    # Compiling takes nearly all of the time, so several processes share it.
    with ProcessPoolExecutor(
        min(default_threads(), 12), multiprocessing.get_context("spawn")
    ) as pool:
        return dict(zip(names, pool.map(conform, names), strict=True))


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


def time_model(name: str, options: argparse.Namespace, limits: Any) -> list[Figure]:
    from seeded_models import CompiledTransformers, SeededOploom, seeded_checkpoint

    device, config, figures = find_device("cuda"), MODELS[name], []

    def measure(label: str, engine: Any, work: Workload) -> None:
        engine.seconds(work, 1)  # Kernels compile, and graphs are captured.
        seconds = median(engine.seconds(work, options.rounds))
        share = (
            None if label == PEER else share_of_limit(engine.runner, config, work, seconds, limits)
        )
        figures.append(Figure(name, label, str(work), work.total_tokens / seconds, share))
        progress(str(figures[-1]))

    checkpoint = seeded_checkpoint(name, config, device)
    for quant in options.quant:
        with closing(SeededOploom(checkpoint, quant, device)) as engine:
            for work in WORKLOADS:
                measure(f"oploom, {quant}", engine, work)
    if name == "1B" and "transformers" not in options.skip:
        most_tokens = DECODE.untimed_prompt_tokens + DECODE.tokens + 1
        measure(PEER, CompiledTransformers(config, device.gpu.place, most_tokens), DECODE)
    return figures


def main() -> None:
    options, started = parse_arguments(), time.perf_counter()
    os.environ["OPLOOM_CACHE_GB"] = "0"  # Seeded weights are not worth keeping.
    gpu = find_device("cuda").gpu

    import torch
    import triton

    from oploom.devices.cuda.limits import measure_limits

    card = torch.cuda.get_device_name(gpu.place)
    results: dict[str, Any] = {
        "card": card,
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
    for name in options.models:
        figures += time_model(name, options, limits)
        record(limits=asdict(limits), figures=[*map(asdict, figures)])

    print(f"{card}: {limits.read_gb_per_s:,.0f} GB/s, {limits.bfloat16_gops / 1e3:,.0f} TFLOPS\n")
    rows = [
        [
            f.model,
            f.engine,
            f.work,
            f"{f.tokens_per_s:,.0f}",
            f"{f.share_of_limit or 0:.0%}" * bool(f.share_of_limit),
        ]
        for f in figures
    ]
    print(markdown(["Model", "Engine", "Work", "Tokens/s", "Share of the limit"], rows))


if __name__ == "__main__":
    run(main)
