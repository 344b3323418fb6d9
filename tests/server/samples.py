"""What the tests ask."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = [{"city": "Paris"}, {"city": "Rome"}]


def user(content):
    return [{"role": "user", "content": content}]


def request_to(path, text, max_tokens=None):
    """The least body that has any endpoint answer `text`."""
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens}
    prompt = {"prompt": text} if path == COMPLETIONS else {"messages": user(text)}
    return prompt | {"max_tokens": max_tokens}


PATHS = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]


def endless(path=CHAT, **more):
    return request_to(path, "Hi", max_tokens=10**9) | {"ignore_eos": True} | more
