import json
from datetime import datetime

import pytest
from support.files import update_json
from support.texts import TEXTS
from transformers import AutoTokenizer

from oploom.errors import CheckpointError, RequestError
from oploom.text import Tokenizer

TOOLS = [{"type": "function", "function": {"name": "météo", "description": "a < b & 'c'"}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return Tokenizer.from_folder(folder)


def prompt_text(tokenizer, messages, **variables):
    return tokenizer.decode(tokenizer.encode_chat(messages, variables))


def oracle_ids(oracle, messages, **variables):
    variables = {"add_generation_prompt": True} | variables
    return oracle.apply_chat_template(messages, return_dict=False, **variables)


def test_prompts_are_those_of_transformers(tokenizer, oracle):
    system = {"role": "system", "content": "Be brief."}
    for text in TEXTS:
        for messages in ([user(text)], [system, user(text), assistant(text), user("Why?")]):
            assert tokenizer.encode_chat(messages) == oracle_ids(oracle, messages)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n    {% if m.content %}\n {{ m.content }}\n  {% endif %}\n"
        "{% endfor %}\n",
        "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ unk_token }}{{ documents is none }}",
        "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
        "{{ m.content | trim | upper }}{% break %}{% endfor %}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}"
        "{{ ns.n }}{{ dict(a=1) | tojson }}{{ dict.fromkeys('ab') | list }}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}",
        "{{ enable_thinking }}{{ add_generation_prompt }}",
    ],
)
def test_the_template_dialect_is_that_of_transformers(folder, template):
    tokenizer = with_template(folder, template)
    messages = [user("Is 1 < 2?"), assistant("<think>hm</think> yes "), user("Why?")]
    variables = {"tools": TOOLS, "enable_thinking": False, "add_generation_prompt": False}
    expected = oracle_ids(AutoTokenizer.from_pretrained(folder), messages, **variables)
    assert tokenizer.encode_chat(messages, variables) == expected


def test_a_template_can_write_the_date(folder):
    before = datetime.now().year
    text = prompt_text(with_template(folder, "{{ strftime_now('%Y') }}"), [user("a")])
    assert before <= int(text) <= datetime.now().year


def test_the_template_file_wins_over_the_config(folder):
    assert prompt_text(with_template(folder, "file"), [user("a")]) == "file"
    update_json(folder / "tokenizer_config.json", chat_template="config")
    assert prompt_text(Tokenizer.from_folder(folder), [user("a")]) == "file"
    (folder / "chat_template.jinja").unlink()
    assert prompt_text(Tokenizer.from_folder(folder), [user("a")]) == "config"


@pytest.mark.parametrize("place", ["files", "config"])
def test_tools_select_the_tool_use_template(folder, place):
    if place == "files":
        (folder / "chat_template.jinja").write_text("default")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("tool_use")
    else:
        (folder / "chat_template.jinja").unlink()
        named = [{"name": name, "template": name} for name in ("default", "tool_use")]
        update_json(folder / "tokenizer_config.json", chat_template=named)
    tokenizer = Tokenizer.from_folder(folder)
    assert prompt_text(tokenizer, [user("a")]) == "default"
    assert prompt_text(tokenizer, [user("a")], tools=TOOLS) == "tool_use"


def test_a_model_without_a_template_says_to_use_a_plain_prompt(folder):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match=r"no default chat template.*plain prompt"):
        Tokenizer.from_folder(folder).encode_chat([user("a")])


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", RequestError, "Roles must alternate"),
        ("{{ messages[3].content }}", RequestError, "rejects these messages"),
        ("{% for m in messages %}", CheckpointError, "not valid Jinja"),
        ("\n", CheckpointError, "template is empty"),
        ("{{ messages.__class__.__name__ }}", CheckpointError, "unsafe"),
        ("{{ messages.append(1) }}", CheckpointError, "unsafe"),
        ("{{ dict.update(messages[0], a=1) }}", RequestError, "no attribute 'update'"),
    ],
)
def test_a_failing_template_says_why(folder, template, error, message):
    with pytest.raises(error, match=message):
        with_template(folder, template).encode_chat([user("a")])


def test_a_namespace_cannot_define_special_methods(folder):
    template = "{% macro text() %}posed{% endmacro %}{{ namespace(__html__=text) | e }}"
    assert prompt_text(with_template(folder, template), [user("a")]).startswith("&lt;Namespace")


def test_text_parts_are_joined_in_order(tokenizer):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    assert tokenizer.encode_chat([user(parts)]) == tokenizer.encode_chat([user("one two")])
    assert tokenizer.encode_chat([user(parts[:1])]) == tokenizer.encode_chat([user("one ")])


def test_null_fields_are_absent_and_a_tool_call_needs_no_content(folder):
    tokenizer = with_template(folder, "{{ messages | tojson }}")
    calls = [{"function": {"name": "f", "arguments": {}}}]
    message = {"role": "assistant", "content": None, "name": None, "tool_calls": calls}
    expected = {"content": "", "role": "assistant", "tool_calls": calls}
    assert json.loads(prompt_text(tokenizer, [message])) == [expected]


@pytest.mark.parametrize(
    ("messages", "variables", "message"),
    [
        ([], None, "non-empty list"),
        ("Hello", None, "non-empty list"),
        (["Hello"], None, r"messages\[0\] must have a role and content"),
        ([user("a"), {"role": "robot", "content": "a"}], None, r"messages\[1\] .* role 'robot'"),
        ([{"role": "user"}], None, "must be a string or a list of text parts"),
        ([user([{"type": "image_url"}])], None, "type 'image_url'; this model reads only text"),
        ([user(["a"])], None, "Each content part"),
        ([user("\ud83d")], None, "lone surrogate"),
        ([user("a")], {"when": datetime.min}, "only JSON values, not datetime"),
        ([user("a")], {"messages": []}, "cannot replace messages"),
        ([user("a")], ["a"], "must map variable names to values"),
    ],
)
def test_a_malformed_conversation_says_what_is_wrong(tiny_llama, messages, variables, message):
    with pytest.raises(RequestError, match=message):
        Tokenizer.from_folder(tiny_llama).encode_chat(messages, variables)
