"""Small templates that lay out tools, calls and results as each family's own template does."""

import json

from support.checkpoints import SPECIAL_TOKENS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Paris", "Zürich"]},
                "metric": {"type": "boolean"},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time."}}
TOOLS = [WEATHER, CLOCK]

_HERMES = """
{%- if tools %}{{ '<|im_start|>system\n<tools>' ~ tools | tojson }}
{{- '</tools>\nCall them within <tool_call></tool_call>.<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' ~ ('user' if m.role == 'tool' else m.role) ~ '\n' }}
{%- if m.role == 'tool' %}{{ '<tool_response>\n' ~ m.content ~ '\n</tool_response>' }}
{%- else %}{{ m.content }}{% endif %}
{%- for call in m.tool_calls %}{{ '\n<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

_THINKING_SWITCH = "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"

_LLAMA = """
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{%- if tools is not none %}{{ header('system') ~ tools | tojson }}<|eot_id|>{% endif %}
{%- for m in messages %}{{ header('ipython' if m.role == 'tool' else m.role) }}
{%- if 'tool_calls' not in m %}{{ m.content }}
{%- elif m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}
{%- else %}{% set f = m.tool_calls[0].function %}
{{- {'name': f.name, 'parameters': f.arguments} | tojson }}
{%- endif %}<|eot_id|>
{%- endfor %}{{ header('assistant') }}"""

_MISTRAL = """
{%- macro id(text) %}{{ text if text | length == 9 else raise_exception('Bad id.') }}{% endmacro %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}
{%- if m.role == 'tool' %}[TOOL_RESULTS]{{ id(m.tool_call_id) }} {{ m.content }}[/TOOL_RESULTS]
{%- elif m.tool_calls %}CALLS<|im_end|>
{%- elif m.role == 'assistant' %}{{ m.content }}<|im_end|>
{%- else %}[INST]{{ m.content }}[/INST]{% endif %}
{%- endfor %}"""
_CALL_ARRAY = """[TOOL_CALLS][
{%- for call in m.tool_calls %}{{ dict(call.function, id=id(call.id)) | tojson }}
{{- ']' if loop.last else ', ' }}{% endfor %}"""
_NAMED_CALLS = """{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]
{{- id(call.id) }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"""

_HERMES_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_QWEN_TOKENS = [*_HERMES_TOKENS, "<think>", "</think>"]
_LLAMA_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
_MISTRAL_TOKENS = [
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[INST]", "[/INST]"),
    *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
]

# The template, the special tokens, and the added tokens that are not marked special.
FAMILIES = {
    "hermes": (_HERMES, [], _HERMES_TOKENS),
    "hermes-spelled": (_HERMES, [], []),
    "thinking": (_HERMES + _THINKING_SWITCH, [], _QWEN_TOKENS),
    "thinking-spelled": (_HERMES + _THINKING_SWITCH, [], []),
    "thinking-opened": (_HERMES + "{{ '<think>\n' }}", [], _QWEN_TOKENS),
    "llama": (_LLAMA, _LLAMA_TOKENS, []),
    "mistral-array": (_MISTRAL.replace("CALLS", _CALL_ARRAY), _MISTRAL_TOKENS, []),
    "mistral-named": (_MISTRAL.replace("CALLS", _NAMED_CALLS), _MISTRAL_TOKENS, []),
    "mistral-thinking": (
        _MISTRAL.replace("CALLS", _NAMED_CALLS),
        [*_MISTRAL_TOKENS, "[THINK]", "[/THINK]"],
        [],
    ),
}


def save_family(folder, family):
    """Give a tiny checkpoint the family's template, and a tokenizer of bytes and its markers."""
    template, special, added = FAMILIES[family]
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, *special])
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def parsed_calls(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]
