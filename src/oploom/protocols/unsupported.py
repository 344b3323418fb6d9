"""Fields that would change a reply, and the values with which they would not.

An endpoint that does not read one of these refuses any other value.
"""

from typing import Any

_NONE: tuple[Any, ...] = ()
_EMPTY: tuple[Any, ...] = ("", [], {})
_ZERO, _ONE, _FALSE, _TRUE = (0,), (1,), (False,), (True,)
_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}

NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # Read by some endpoints only.
    "add_generation_prompt": _TRUE,
    "best_of": _ONE,
    "chat_template_kwargs": _EMPTY,
    "continue_final_message": _FALSE,
    "echo": _FALSE,
    "instructions": _EMPTY,
    "logprobs": _FALSE,
    "max_completion_tokens": _NONE,
    "max_output_tokens": _NONE,
    "max_tokens": _NONE,
    "messages": _EMPTY,
    "n": _ONE,
    "parallel_tool_calls": _TRUE,
    "prompt": _EMPTY,
    "reasoning": _EMPTY,
    "reasoning_effort": _NONE,
    "response_format": ({"type": "text"},),
    "stop_sequences": _EMPTY,
    "system": _EMPTY,
    "thinking": _EMPTY,
    "tool_choice": ("auto", "none"),
    "tools": _EMPTY,
    "top_logprobs": _ZERO,
    # OpenAI
    "audio": _NONE,
    "background": _FALSE,
    "conversation": _NONE,
    "function_call": ("auto", "none"),
    "functions": _EMPTY,
    "modalities": (["text"],),
    "moderation": _NONE,
    "previous_response_id": _NONE,
    "suffix": _EMPTY,
    "verbosity": ("medium",),
    "web_search_options": _NONE,
    # Anthropic
    "compaction": _NONE,
    "container": _NONE,
    "context_management": (*_EMPTY, {"edits": []}, _KEEP_THINKING),
    "mcp_servers": _EMPTY,
    "resumption": _NONE,
    "thread": _NONE,
    # llama-server
    "dry_multiplier": _ZERO,
    "dynatemp_range": _ZERO,
    "lora": _EMPTY,
    "mirostat": _ZERO,
    "n_cmpl": _ONE,
    "n_predict": (-1,),
    "n_probs": _ZERO,
    "post_sampling_probs": _FALSE,
    "tfs_z": _ONE,
    "top_n_sigma": (-1, 0),
    "typical_p": _ONE,
    "xtc_probability": _ZERO,
    # vLLM
    "add_special_tokens": _NONE,
    "allowed_token_ids": _NONE,
    "bad_words": _EMPTY,
    "chat_template": _EMPTY,
    "documents": _EMPTY,
    "guided_choice": _NONE,
    "guided_grammar": _NONE,
    "guided_json": _NONE,
    "guided_regex": _NONE,
    "include_stop_str_in_output": _FALSE,
    "length_penalty": _ONE,
    "logits_processors": _EMPTY,
    "max_new_tokens": _NONE,
    "min_tokens": _ZERO,
    "prompt_embeds": _NONE,
    "prompt_logprobs": _NONE,
    "skip_special_tokens": _TRUE,
    "stop_token_ids": _EMPTY,
    "structured_outputs": _EMPTY,
    "truncate_prompt_tokens": _NONE,
    "use_beam_search": _FALSE,
}
