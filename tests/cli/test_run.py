"""`oploom run` for one reply."""

import json
import os
import re
import subprocess
import sys

import pytest
from api.edits import BOS_TEXT, add_bos_twice, edit_json
from text.tool_formats import save_family

from oploom.api import load

RUN = [sys.executable, "-m", "oploom", "run"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def answer(model, question, system=None, **options):
    opening = [] if system is None else [{"role": "system", "content": system}]
    return model.chat([*opening, {"role": "user", "content": question}], max_tokens=9, **options)


def test_the_reply_goes_to_stdout_and_the_speed_to_stderr(oploom, model, tiny_llama):
    status, out, err = oploom("run", "-p", "Hi", tiny_llama, "--system", "Be", "--max-tokens", 9)
    reply = answer(model, "Hi", system="Be")
    assert (status, out) == (0, reply.text + "\n")
    rate = r"[\d.]+ tokens/s"
    assert re.fullmatch(
        f"prompt: {reply.usage.prompt_tokens} tokens, {rate}; reply: 9 tokens, {rate}\n", err
    )


@pytest.mark.parametrize(
    ("piped", "flags", "question"),
    [
        ("Hé\n".encode(), [], "Hé"),
        ("Hé\r\nyou\r\n".encode("utf-16"), [], "Hé\nyou"),
        ("Hé".encode("utf-8-sig"), [], "Hé"),
        (b"A text\n", ["-p", "Why?"], "A text\n\nWhy?"),
    ],
)
def test_piped_text_is_the_prompt(oploom, model, tiny_llama, piped, flags, question):
    outcome = oploom("run", tiny_llama, *flags, "--max-tokens", 9, stdin=piped)
    assert outcome.out == answer(model, question).text + "\n"


def test_sampling_flags_are_the_options_of_the_same_name(oploom, model, tiny_llama):
    options = {
        "temperature": 1.4,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.2,
        "presence_penalty": -0.5,
        "frequency_penalty": 0.3,
        "logit_bias": {"50": 2},
        "seed": 4,
        "logprobs": 2,
    }
    flags = [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in options.items()]
    outcome = oploom("run", tiny_llama, "-p", "Hi", "--max-tokens", 9, "--no-speculate", *flags)
    printed, reply = json.loads(outcome.out), answer(model, "Hi", **options)
    assert (printed["text"], printed["token_ids"]) == (reply.text, reply.token_ids)
    assert [entry["logprob"] for entry in printed["logprobs"]] == [
        entry.logprob for entry in reply.logprobs
    ]


def test_reasoning_goes_to_stderr(oploom, folder):
    with load(save_family(folder, "thinking-opened")) as model:
        x, closer = model.tokenize("x</think>")
    # Once "x" has been said and penalized, the closer is the likeliest token.
    flags = ["--logit-bias", json.dumps({x: 200, closer: 100}), "--presence-penalty", 150]
    command = ["run", folder, "-p", "Hi", "--regex", "Yes", *flags]
    status, out, err = oploom(*command)
    assert (status, out) == (0, "Yes\n") and err.startswith("x\n\nprompt: ")
    status, out, err = oploom(*command, "--max-tokens", 1)
    assert (status, out) == (0, "") and re.match("x\nThe reply ended in its reasoning.*--max", err)
    assert json.loads(oploom(*command, "--json").out)["reasoning"] == "x"


def test_stop_may_be_repeated(oploom, model, tiny_llama):
    bias = json.dumps({model.tokenize("z")[0]: 100})
    flags = ["--logit-bias", bias, "--stop", "zzz", "--stop", "never", "--json"]
    printed = json.loads(oploom("run", tiny_llama, "-p", "Hi", *flags).out)
    assert (len(printed["token_ids"]), printed["finish_reason"]) == (3, "stop")


def test_raw_and_templated_prompts_have_one_bos(oploom, model, folder):
    add_bos_twice(folder)
    expected = model.generate(BOS_TEXT + "Hi", max_tokens=9)
    for flags in (["-p", "Hi"], ["--raw", "-p", "Hi"], ["--raw", "-p", BOS_TEXT + "Hi"]):
        printed = json.loads(oploom("run", folder, *flags, "--max-tokens", 9, "--json").out)
        assert printed["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
        assert printed["token_ids"] == expected.token_ids


def test_a_reply_that_fills_the_context_says_so(oploom, tiny_llama):
    command = ["run", tiny_llama, "-p", "Hi", "--context", 40, "--ignore-eos"]
    assert "cut short: it filled the context of 40" in oploom(*command).err
    assert "cut short" not in oploom(*command, "--max-tokens", 2).err


@pytest.mark.parametrize(
    ("flags", "piped", "message"),
    [
        ([], b"", "The prompt is empty"),
        (["-p", " "], b"\n", "The prompt is empty"),
        ([], b"caf\xe9 au lait", "not Unicode text"),
        (["-p", "Hi " * 50, "--context", 40], b"", "the context holds 40 tokens"),
        (["-p", "Hi", "--logit-bias", '{"9999": 1}'], b"", "9999 is out of range"),
        (["-p", "Hi", "--raw", "--system", "Be"], b"", "no place for --system"),
        (["-p", "Hi", "--quant", "int3"], b"", "int3"),
        (["-p", "Hi", "--device", "abacus"], b"", "abacus"),
    ],
)
def test_a_bad_request_is_one_line(oploom, tiny_llama, flags, piped, message):
    assert message in oploom("run", tiny_llama, *flags, stdin=piped).error()


def test_a_bad_checkpoint_is_one_line(oploom, folder):
    assert "does not exist" in oploom("run", folder / "two\nlines", "-p", "Hi").error()
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors is incomplete" in oploom("run", folder, "-p", "Hi").error()
    edit_json(folder / "config.json", model_type="abacus", architectures=["AbacusForCausalLM"])
    assert "abacus" in oploom("run", folder, "-p", "Hi").error().lower()


def test_options_are_checked_before_the_model_is_looked_for(oploom, tmp_path):
    assert "top_p must be" in oploom("run", tmp_path / "none", "-p", "Hi", "--top-p", 2).error()


def test_an_endless_pipe_is_refused(oploom, tiny_llama):
    assert "piped input has over" in oploom("run", tiny_llama, stdin=b"y\n" * (17 << 20)).error()


def test_a_silent_pipe_is_waited_for_only_on_request(model, tiny_llama):
    command = [*RUN, tiny_llama, "-p", "Why?", "--max-tokens", "9"]
    with (
        subprocess.Popen([*command, "--stdin"], stdin=subprocess.PIPE, **PIPES) as patient,
        subprocess.Popen(command, stdin=subprocess.PIPE, **PIPES) as hasty,
    ):
        assert hasty.wait(60) == 0
        assert hasty.stdout.read().decode() == answer(model, "Why?").text + "\n"
        assert b"Standard input is silent" in hasty.stderr.read()
        out, _ = patient.communicate(b"Late", timeout=60)
        assert out.decode() == answer(model, "Late\n\nWhy?").text + "\n"


def test_a_reader_that_leaves_ends_the_reply_quietly(long_winded):
    command = [*RUN, *long_winded, "-p", "Hi"]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=buffered, **PIPES) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (141, b"")


def test_an_ascii_locale_does_not_break_the_reply(model, tiny_llama):
    bias = json.dumps({model.tokenize("é")[0]: 100})
    done = subprocess.run(
        [*RUN, tiny_llama, "-p", "Hi", "--max-tokens", "2", "--logit-bias", bias],
        input=b"",
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        **PIPES,
    )
    assert (done.returncode, done.stdout) == (0, b"??\n")
