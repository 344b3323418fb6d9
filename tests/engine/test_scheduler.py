"""The scheduler and the pages, with no model."""

from random import Random

import pytest
from engine.scripted import PAGE_TOKENS, Memory

from oploom.engine.pages import PagedState
from oploom.engine.scheduler import Scheduler, Sequence, StepLimits


class Simulation:
    """Each sequence grows by a token a step, and by its right guesses, up to its length."""

    def __init__(self, pages=100, kept=None, tokens=16, outputs=6, mixed_tokens=8):
        self.limits = StepLimits(tokens, outputs, mixed_tokens)
        self.state = PagedState(pages, PAGE_TOKENS, kept)
        self.scheduler = Scheduler(self.state, self.limits)
        self.memory = Memory()
        self.lengths = {}

    def add(self, prompt, more=1):
        sequence = Sequence(list(prompt), wanted=len(prompt) - 1)
        self.lengths[sequence] = len(prompt) + more
        self.scheduler.add(sequence)
        return sequence

    def cancel(self, sequence, is_sound=True):
        self.scheduler.remove(sequence, is_sound)
        del self.lengths[sequence]

    def step(self, guess=lambda: []):
        chunks = self.scheduler.schedule()
        self.memory.copy_pages(self.state.copies)
        for sequence, chunk in chunks.items():
            if len(chunk.tokens) == sequence.remaining:
                room = self.lengths[sequence] - len(sequence.tokens) - 1
                self.scheduler.extend(sequence, guess()[:room])
        assert sum(len(chunk.tokens) for chunk in chunks.values()) <= self.limits.tokens
        assert sum(chunk.outputs for chunk in chunks.values()) <= self.limits.outputs

        histories = [self.memory.write(chunk) for chunk in chunks.values()]
        for sequence, history in zip(chunks, histories, strict=True):
            end = min(len(history), len(sequence.tokens))
            assert history[:end] == sequence.tokens[:end]
            while end == len(sequence.tokens):
                sequence.tokens.append(sum(sequence.tokens) % 2)
                end += history[end : end + 1] == sequence.tokens[-1:]
            self.state.advance(sequence, end - sequence.computed)
            sequence.wanted = max(sequence.wanted, end)
            if len(sequence.tokens) == self.lengths[sequence]:
                self.cancel(sequence)
        return {sequence: len(chunk.tokens) for sequence, chunk in chunks.items()}

    def serve(self, prompt, more=1):
        sequence = self.add(prompt, more)
        while self.lengths:
            assert self.step()
        return sequence.reused


@pytest.mark.parametrize("seed", range(60))
def test_a_random_walk_answers_every_request_and_leaks_no_page(seed):
    random = Random(seed)
    pages = random.choice([3, 6, 12, 40])
    limits = random.choice([(1, 1, 1), (7, 2, 3), (16, 6, 8), (90, 20, 40)])
    run = Simulation(pages, random.choice([None, 0, 2]), *limits)
    longest, texts = min(pages * PAGE_TOKENS, 60), [[]]

    for turn in range(10**5):
        if turn < 150 and random.random() < 0.4:
            known = random.choice(texts)
            fresh = random.choices(range(2), k=random.randint(1, longest // 2))
            prompt = (known[: random.randint(0, len(known))] + fresh)[: longest - 1]
            texts.append(run.add(prompt, random.randint(1, longest - len(prompt))).tokens)
        if run.lengths and turn < 150 and random.random() < 0.08:
            run.cancel(random.choice(list(run.lengths)), is_sound=random.random() < 0.7)
        if not run.lengths and turn >= 150:
            break
        oldest = next(iter(run.lengths), None)
        served = run.step(lambda: random.choices(range(2), k=random.randint(0, 5)))
        assert oldest is None or served
        held = {page for sequence in run.lengths for page in sequence.pages}
        assert run.state.used == len(held) == pages - run.state.available
    assert not run.lengths and run.state.available == pages


def test_a_long_prompt_goes_in_small_chunks_beside_replies():
    run = Simulation()
    reply = run.add([1], more=20)
    run.step()
    prompt = run.add(range(20))
    steps = [run.step() for _ in range(3)]
    assert steps == [{reply: 1, prompt: 8}, {reply: 1, prompt: 8}, {reply: 1, prompt: 4}]


def test_short_prompts_pass_a_long_one_but_cannot_starve_it():
    run = Simulation()
    long = run.add(range(100))
    run.step()
    for first in range(200, 205):
        shorts = [run.add([first + 10 * i] * 5) for i in range(3)]
        served = run.step()
        assert served[long] >= 8 and len(served) > 1
    assert shorts[-1] in run.scheduler.waiting


def test_a_request_waits_for_free_pages_and_nobody_overtakes_it():
    run = Simulation(pages=5)
    first, large, small = run.add(range(9), more=3), run.add(range(50, 62)), run.add([99])
    assert [list(run.step()) for _ in range(4)] == [[first]] * 3 + [[large, small]]


def test_the_youngest_is_preempted_and_resumes_from_the_cache():
    run = Simulation(pages=6)
    older, younger = run.add([1], more=15), run.add([2], more=15)
    steps = []
    while run.lengths:
        steps.append(run.step())
    assert all(step[older] == 1 for step in steps[:15])
    assert (run.scheduler.preemptions, younger.reused) == (1, 0)
    assert sum(step.get(younger, 0) for step in steps) == 15 + PAGE_TOKENS


def test_prompts_that_arrive_together_compute_their_shared_start_once():
    run = Simulation(tokens=500, mixed_tokens=500)
    sequences = [run.add([*range(70), 100 + i], more=3) for i in range(4)]
    run.serve([5])
    assert [sequence.reused for sequence in sequences] == [0, 70, 70, 70]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    run = Simulation(pages=6)
    a, b, c = ([first] * 8 for first in (1, 2, 3))
    assert [run.serve(prompt) for prompt in (a, b, a, c)] == [0, 0, 7, 0]
    run.serve([4])
    found = [run.state.reusable(Sequence(prompt, wanted=8)) for prompt in (a, b, c)]
    assert found == [8, 4, 8]


def test_few_idle_pages_are_kept_so_few_are_ever_touched():
    run = Simulation(pages=100, kept=3)
    for first in range(20):
        run.serve([first] * 8)
    assert sorted(run.memory.held) == list(range(5))
    assert run.serve([19] * 8) == 7


def test_a_sequence_in_doubt_leaves_nothing_new_in_the_cache():
    run = Simulation()
    sequence = run.add([1], more=9)
    run.step(), run.step()
    run.cancel(sequence, is_sound=False)
    assert run.serve(sequence.tokens) == 0
