"""Requests that need only the tokenizer. They take the fields of llama-server and of vLLM."""

from oploom.protocols.backend import Backend
from oploom.protocols.chat import ChatMessage, Conversed
from oploom.protocols.failures import Failure
from oploom.protocols.fields import Body, Many, Turns, first_given
from oploom.protocols.messages import MessagesBody
from oploom.protocols.wire import Json


class TokenizeBody(Body, Conversed):
    content: str | None = None
    prompt: str | None = None
    messages: Turns[ChatMessage] | None = None
    add_special: bool | None = None
    add_special_tokens: bool | None = None
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Many[int]


def tokenize(body: TokenizeBody, model: Backend) -> Json:
    if [body.content, body.prompt, body.messages].count(None) != 2:
        raise Failure(400, "Give exactly one of content, prompt and messages.")
    tokenizer, text = model.tokenizer, body.content or body.prompt or ""
    if body.messages:
        ids = model.encode([message.plain() for message in body.messages], **body.chat_options())
    elif first_given(body.add_special, body.add_special_tokens, body.prompt is not None):
        ids = tokenizer.encode_prompt(text)
    else:
        ids = tokenizer.encode(text)
    tokens = [{"id": id_, "piece": _piece(id_, model)} for id_ in ids] if body.with_pieces else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": model.context}


def _piece(token_id: int, model: Backend) -> str | list[int]:
    piece = model.tokenizer.token_bytes(token_id)
    try:
        return model.tokenizer.decode([token_id]) if piece is None else piece.decode()
    except UnicodeDecodeError as error:
        return list(error.object)


def detokenize(body: DetokenizeBody, model: Backend) -> Json:
    text = model.detokenize(body.tokens)
    return {"content": text, "prompt": text}


def count_tokens(body: MessagesBody, model: Backend) -> Json:
    request = body.request()
    return {"input_tokens": len(model.encode(request.prompts[0], **request.options))}
