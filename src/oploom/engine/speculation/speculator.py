"""Decides how many guesses each reply gets: those that raise the expected tokens per second."""

import logging
import sys
from collections.abc import Mapping

from oploom.engine.jobs import Job
from oploom.engine.reply import Reply
from oploom.engine.runner import Runner
from oploom.engine.speculation.costs import StepCosts
from oploom.engine.speculation.draft_model import Draft, DraftModel
from oploom.engine.speculation.lookup import Lookup

_DEEPEST = 31
_LEAST_CHANCE = 0.05
# Chances and costs are estimates, and their errors favour whatever is picked.
_MARGIN = 1.02

Guesses = tuple[list[int], list[float]]
"""Tokens, and for each the chance that it is accepted."""


class Speculator:
    def __init__(self, runner: Runner, draft: Runner | None) -> None:
        self.costs = StepCosts(runner.limits.outputs)
        self._most_tokens = runner.limits.outputs
        self._can_look_up = runner.vocab_size <= sys.maxunicode
        self._lookups: dict[Job, Lookup] = {}
        self._model = DraftModel(draft, runner) if draft else None

    def forget(self, job: Job) -> None:
        self._lookups.pop(job, None)
        if self._model and isinstance(job, Reply):
            self._model.forget(job)

    def guess(self, replies: list[Reply]) -> dict[Reply, list[int]]:
        """For a step that holds one token of each of these replies, and nothing else."""
        willing = [reply for reply in replies if reply.options.speculate and _room(reply) > 0]
        offers: dict[Reply, Guesses] = {}
        for reply in willing if self._can_look_up else ():
            if (lookup := self._lookups.get(reply)) is None:
                lookup = self._lookups[reply] = Lookup(reply.tokens, reply.prompt_tokens)
            if (guesses := lookup.guess(_room(reply), _LEAST_CHANCE))[0]:
                offers[reply] = guesses
        spent = 0.0
        if self._model and willing and self.costs.unit:
            try:
                spent = self._draft(self._model, willing, len(replies), offers)
            except Exception as error:
                self._model = None
                logging.getLogger("oploom").warning("The draft model is dropped: %r", error)
        return self._choose(offers, len(replies), spent)[0] if offers else {}

    def _choose(
        self, offers: Mapping[Reply, Guesses], replies: int, spent: float
    ) -> tuple[dict[Reply, list[int]], float]:
        """The best guesses, and the tokens that they give for each unit of cost."""
        chances = sorted((c for _, each in offers.values() for c in each), reverse=True)
        costs, expected = self.costs.relative, float(replies)
        best, least = _MARGIN * replies / (costs[replies] + spent), 2.0
        for tokens, chance in enumerate(chances[: self._most_tokens - replies], replies + 1):
            expected += chance
            if (rate := expected / (costs[tokens] + spent)) > best:
                best, least = rate, chance
        chosen = {
            reply: tokens[: sum(chance >= least for chance in each)]
            for reply, (tokens, each) in offers.items()
            if each[0] >= least
        }
        return chosen, best

    def _draft(
        self, model: DraftModel, willing: list[Reply], replies: int, offers: dict[Reply, Guesses]
    ) -> float:
        """Put the small model's guesses among the offers. Give what they cost."""
        # A sure copy is free, and as good.
        unsure = [r for r in willing if r not in offers or offers[r][1][0] < model.record.rate]
        drafts = [draft for draft in map(model.open, unsure) if self._repays(model, draft)]
        spent, tokens = 0.0, replies
        while drafts and tokens + len(drafts) <= self._most_tokens:
            drafting = model.seconds(len(drafts), self.costs) / self.costs.unit
            checking = self.costs.relative[tokens + len(drafts)] - self.costs.relative[tokens]
            gain = model.record.rate * sum(d.chances[-1] if d.chances else 1 for d in drafts)
            if gain < self._choose(offers, replies, spent)[1] * (drafting + checking):
                break
            drafts = model.deepen(drafts)
            spent, tokens = spent + drafting, tokens + len(drafts)
            for draft in drafts:
                if sum(draft.chances) >= sum(offers.get(draft.reply, ([], []))[1]):
                    offers[draft.reply] = draft.guesses, draft.chances
            drafts = [draft for draft in drafts if len(draft.guesses) < _room(draft.reply)]
        if not spent:
            model.rest()
        return spent

    def _repays(self, model: DraftModel, draft: Draft) -> bool:
        """Reading a long prompt pays only in a long reply, which its length so far foretells."""
        written = len(draft.reply.tokens) - draft.reply.prompt_tokens
        to_come = min(written, draft.reply.full_length - len(draft.reply.tokens))
        return model.seconds(model.unread(draft), self.costs) <= to_come * self.costs.unit / 4


def _room(reply: Reply) -> int:
    return min(_DEEPEST, reply.most_guesses)
