import pytest
from engine.scripted import EOS, PROMPT, ScriptedRunner, wait_until_idle

from oploom.engine.generation import Engine
from oploom.text import Tokenizer


@pytest.fixture(scope="session")
def tokenizer(tiny_llama):
    return Tokenizer.from_folder(tiny_llama)


@pytest.fixture
def engine_for(tokenizer):
    """Makes an engine from a script, or from the text or the steps of its reply to PROMPT."""
    engines = []

    def make(script, eos=(EOS,), draft=None, limits=ScriptedRunner.limits, **sizes):
        if not callable(script):
            steps = [*tokenizer.encode(script), EOS] if isinstance(script, str) else script
            return make(lambda history: steps[len(history) - len(PROMPT)], eos, **sizes)
        runner = ScriptedRunner(script, **sizes)
        runner.limits = limits
        engines.append(Engine(runner, tokenizer, frozenset(eos), draft))
        return engines[-1]

    yield make
    for engine in engines:
        wait_until_idle(engine)
