"""The medians and ratios of a comparison."""

from dataclasses import dataclass
from statistics import median

from rounds import OPLOOM, Round
from tables import markdown
from workloads import Workload


@dataclass(frozen=True)
class Standing:
    """One workload's result. Speeds are medians over the rounds, and ratios are of medians."""

    workload: str
    speeds: dict[str, float]
    ratios_to_fastest_peer: dict[str, float]
    oploom_share_of_limit: float | None


def standing(workload: Workload, rounds: list[Round]) -> Standing:
    samples = [each.speeds[str(workload)] for each in rounds]
    speeds = {label: median(sample[label] for sample in samples) for label in samples[0]}
    fastest_peer = max((speed for label, speed in speeds.items() if label != OPLOOM), default=None)
    ratios = {label: speeds[label] / fastest_peer for label in speeds} if fastest_peer else {}
    has_limit = workload.kind in rounds[0].limits
    share = speeds[OPLOOM] / _median_limit(workload.kind, rounds) if has_limit else None
    return Standing(str(workload), speeds, ratios, share)


def report(standings: list[Standing], rounds: list[Round], *more_rows: list[str]) -> str:
    rows = [[label, *(_cell(each, label) for each in standings)] for label in standings[0].speeds]
    rows += more_rows
    note = f"Medians of {len(rounds)} round(s); in brackets, the ratio to the fastest peer."
    if standings[0].oploom_share_of_limit:
        shares = (f"{each.oploom_share_of_limit:.0%}" for each in standings)
        rows.append(["oploom's share of the limit", *shares])
        note += (
            f" Limits: {_median_limit('int8_gops', rounds):,.0f} int8 GOPS for prefill's linear"
            f" layers, {_median_limit('read_gb_per_s', rounds):.1f} GB/s for decode's weights."
        )
    return f"{markdown(['Tokens/s', *(each.workload for each in standings)], rows)}\n\n{note}"


def _cell(standing: Standing, label: str) -> str:
    ratio = standing.ratios_to_fastest_peer.get(label)
    return f"{standing.speeds[label]:,.1f}" + (f" ({ratio:.2f}x)" if ratio else "")


def _median_limit(name: str, rounds: list[Round]) -> float:
    return median(each.limits[name] for each in rounds)
