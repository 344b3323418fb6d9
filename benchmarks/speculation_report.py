"""The tables of speculation.py."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import median

from answers import Answer
from tables import markdown

PLAIN = "oploom, plain"
SPECULATED = "oploom, speculated"


@dataclass
class Trial:
    """A prompt, and each contender's answer to it in each round."""

    category: str
    name: str
    text: str
    temperature: float
    answers: dict[str, list[Answer]] = field(default_factory=dict)

    def answer(self, label: str) -> Answer:
        """With the median times."""
        answers = self.answers[label]
        decode_seconds = median(each.decode_seconds for each in answers)
        seconds = median(each.seconds for each in answers)
        return replace(answers[0], decode_seconds=decode_seconds, seconds=seconds)


def report(trials: list[Trial], bench_speeds: dict[str, list[float]]) -> str:
    categories: dict[str, list[Trial]] = {}
    for trial in _sound(trials, PLAIN):
        categories.setdefault(trial.category, []).append(trial)
    header = ["Category", "Prompts", "Tokens", "Plain, tokens/s", "Speculated, tokens/s", "Decode"]
    header += ["Whole request", "Drafts accepted", "Median prompt", "Worst prompt"]
    parts = [markdown(header, (_category_row(*each) for each in categories.items()))]

    labels = list(trials[0].answers)
    rows = [
        [label, *(_server_cell(label, group) for group in categories.values())]
        for label in labels
        if label not in (PLAIN, SPECULATED)
    ]
    rows += [
        [label, *(_peer_cell(median(speeds), group) for group in categories.values())]
        for label, speeds in bench_speeds.items()
    ]
    if rows:
        parts.append(markdown(["Peer's decode, tokens/s", *categories], rows))
        parts.append("In brackets, the ratio of oploom's speculated decode to the peer's.")
    for label in labels:
        flaws = [f"{each.name} ({flaw})" for each in trials if (flaw := each.answer(label).flaw)]
        if flaws and label != SPECULATED:
            parts.append(f"Left out for {'all' if label == PLAIN else label}: {', '.join(flaws)}.")
    return "\n\n".join(parts)


def describe(trial: Trial) -> str:
    """One prompt's result, for the progress lines."""
    answer = trial.answer(SPECULATED)
    result = answer.flaw or (
        f"{_speed([trial], PLAIN):.1f} tokens/s plain, {_gain([trial]):.2f}x speculated,"
        f" {answer.accepted} of {answer.drafted} drafts accepted"
    )
    return f"{trial.category}, {trial.name}: {len(answer.token_ids)} tokens, {result}"


def _category_row(category: str, trials: list[Trial]) -> list[str]:
    plain, speculated = (
        sum(trial.answer(label).seconds for trial in trials) for label in (PLAIN, SPECULATED)
    )
    worst = min(trials, key=lambda trial: _gain([trial]))
    return [
        category,
        str(len(trials)),
        f"{sum(len(trial.answer(PLAIN).token_ids) for trial in trials):,}",
        f"{_speed(trials, PLAIN):,.1f}",
        f"{_speed(trials, SPECULATED):,.1f}",
        f"{_gain(trials):.2f}x",
        f"{plain / speculated:.2f}x",
        _acceptance(trials, SPECULATED) or "no drafts",
        f"{median(_gain([trial]) for trial in trials):.2f}x",
        f"{_gain([worst]):.2f}x ({worst.name})",
    ]


def _server_cell(label: str, trials: list[Trial]) -> str:
    if not (trials := _sound(trials, label)):
        return ""
    cell, acceptance = _peer_cell(_speed(trials, label), trials), _acceptance(trials, label)
    return f"{cell}, {acceptance} accepted" if acceptance else cell


def _peer_cell(speed: float, trials: list[Trial]) -> str:
    return f"{speed:,.1f} ({_speed(trials, SPECULATED) / speed:.2f}x)"


def _sound(trials: Iterable[Trial], label: str) -> list[Trial]:
    return [trial for trial in trials if not trial.answer(label).flaw]


def _speed(trials: list[Trial], label: str) -> float:
    answers = [trial.answer(label) for trial in trials]
    steps = sum(len(each.token_ids) - 1 for each in answers)  # The prompt's pass gives the first.
    return steps / sum(each.decode_seconds for each in answers)


def _gain(trials: list[Trial]) -> float:
    return _speed(trials, SPECULATED) / _speed(trials, PLAIN)


def _acceptance(trials: list[Trial], label: str) -> str | None:
    answers = [trial.answer(label) for trial in trials]
    drafted = sum(each.drafted for each in answers)
    return f"{sum(each.accepted for each in answers) / drafted:.0%}" if drafted else None
