"""`oploom run` at a terminal, driven through a pseudo-terminal."""

import json
import os
import re
import select
import subprocess
import sys

import pytest

pty = pytest.importorskip("pty")

CTRL_C, CTRL_D = "\x03", "\x04"

# Ctrl-C reaches only a process that controls the terminal, and a background job ignores it.
LAUNCH = """
import os, runpy, signal
os.login_tty(os.dup(0))
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("oploom", run_name="__main__")
"""


class Terminal:
    def __init__(self, *arguments):
        self._keyboard, screen = pty.openpty()
        self._unread = b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", LAUNCH, "run", *map(str, arguments)],
            stdin=screen,
            stdout=screen,
            stderr=screen,
            env=os.environ | {"TERM": "dumb", "NO_COLOR": "1"},
        )
        os.close(screen)

    def type(self, keys):
        os.write(self._keyboard, keys.encode(errors="surrogateescape"))

    def until(self, text):
        """What the terminal shows up to and including `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._keyboard], [], [], 60)[0], self._unread
            try:
                shown = os.read(self._keyboard, 1 << 16)
            except OSError:
                shown = b""
            assert shown, self._unread
            self._unread += shown
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace") + text

    def ask(self, line):
        self.type(line + "\n")
        return self.until(">>> ")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)


@pytest.fixture
def start(model):
    """Starts `oploom run` on a model that is made to repeat one character."""
    terminals = []

    def start(*arguments, says="z"):
        (token,) = model.tokenize(says)
        terminals.append(Terminal(*arguments, "--logit-bias", json.dumps({token: 100})))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.close()


def prompt_tokens(shown):
    return int(re.search(r"prompt: (\d+) tokens", shown)[1])


def count(model, system, *turns):
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return len(model.tokenizer.encode_chat([{"role": "system", "content": system}, *messages]))


def test_a_chat_remembers_until_the_context_is_full(start, model, tiny_llama):
    first, second, third = "Hello", "Why is the sky blue?", "Hi"
    context = count(model, "Be", first, "zzz", second) + 3
    terminal = start(tiny_llama, "--system", "Be", "--max-tokens", 3, "--context", context)
    terminal.until(">>> ")

    shown = terminal.ask(first)
    assert "zzz\r\n" in shown and prompt_tokens(shown) == count(model, "Be", first)
    assert "prompt:" not in terminal.ask("  ")
    shown = terminal.ask(second)
    assert "dropped" not in shown and prompt_tokens(shown) == context - 3

    # A line that could never fit costs none of the conversation.
    assert f"but the context holds {context} tokens" in terminal.ask("long " * 100)
    shown = terminal.ask(third)
    assert "The context is full: dropped the oldest turn." in shown
    assert prompt_tokens(shown) == count(model, "Be", second, "zzz", third)

    assert "zzz" in terminal.ask("caf\udce9!")
    terminal.type(CTRL_D)
    assert terminal.process.wait(60) == 0


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(start, long_winded):
    terminal = start(*long_winded)
    terminal.until(">>> ")
    for _ in range(2):
        terminal.type("Hello\n")
        terminal.until("zzzz")
        terminal.type(CTRL_C)
        shown = terminal.until(">>> ")
        assert "Stopped" in shown and "Traceback" not in shown and "tokens/s" not in shown
    terminal.type(CTRL_D)
    assert terminal.process.wait(60) == 0


def test_ctrl_c_ends_a_single_reply(start, long_winded):
    terminal = start(*long_winded, "-p", "Hello")
    terminal.until("zzzz")
    terminal.type(CTRL_C)
    terminal.until("\n")
    assert terminal.process.wait(60) == 130


def test_a_reply_cannot_send_escape_codes_to_the_terminal(start, tiny_llama):
    shown = start(tiny_llama, "-p", "Hello", "--max-tokens", 2, says="\x1b").until("tokens/s")
    assert "\\x1b\\x1b" in shown and "\x1b" not in shown


def test_a_model_with_no_template_cannot_start_a_chat(start, folder):
    (folder / "chat_template.jinja").unlink()
    terminal = start(folder)
    assert ">>>" not in terminal.until("no default chat template")
    assert terminal.process.wait(60) == 1
