"""What one JSON record of a data set holds: a text, a chat, or an instruction and its answer."""

import json
from typing import Any, NamedTuple

FORMS = (
    'a string, {"text": ...}, {"messages": [{"role": ..., "content": ...}, ...]}, ShareGPT\'s '
    '{"conversations": [{"from": ..., "value": ...}, ...]} or Alpaca\'s {"instruction": ..., '
    '"output": ...}'
)
_CHAT_KEYS = ("messages", "conversations", "conversation")
# The fields that make up the user's turn, of which the first is required, and then the answer's.
_EXCHANGES = (
    (("instruction", "input"), "output"),
    (("instruction", "context", "input"), "response"),
    (("prompt",), "completion"),
)
# ShareGPT's speakers, as chat templates call them.
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "function_call"), "assistant"
)

Turn = dict[str, Any]


class Document(NamedTuple):
    """An instruction and its answer have both forms, since a base model has no chat template."""

    text: str | None = None
    chat: list[Turn] | None = None


def as_turn(turn: object) -> Turn | None:
    if not isinstance(turn, dict):
        return None
    if isinstance(speaker := turn.get("from"), str):
        turn = {"role": _ROLES.get(speaker, speaker), "content": turn.get("value")}
    content = turn.get("content")
    # A template for text alone would print a list of parts as Python does.
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
        turn = turn | {"content": content}
    has_content = isinstance(content, str) or "tool_calls" in turn
    return turn if "role" in turn and has_content else None


def _chat(turns: object, opening: list[Turn]) -> Document | None:
    if isinstance(turns, str):  # as an export from a table has it
        try:
            turns = json.loads(turns)
        except ValueError:
            return None
    if not isinstance(turns, list):
        return None
    chat = [turn for turn in map(as_turn, turns) if turn]
    if len(chat) < len(turns):
        return None
    if not chat:
        return Document("")
    return Document(chat=chat if chat[0]["role"] == "system" else opening + chat)


def as_document(record: object) -> Document | None:
    """None unless the record has one of the known forms."""
    if isinstance(record, str):
        return Document(record)
    if not isinstance(record, dict):
        return _chat(record, [])
    strings = {key: value for key, value in record.items() if isinstance(value, str)}
    opening = [{"role": "system", "content": strings["system"]}] if strings.get("system") else []
    if turns := next(filter(None, map(record.get, _CHAT_KEYS)), None):
        return _chat(turns, opening)
    if "text" in strings:
        return Document(strings["text"])
    for asking, answering in _EXCHANGES:
        if asking[0] in strings and answering in strings:
            question = "\n\n".join(filter(None, map(strings.get, asking)))
            turns = [
                *opening,
                {"role": "user", "content": question},
                {"role": "assistant", "content": strings[answering]},
            ]
            return Document("\n\n".join(turn["content"] for turn in turns), turns)
    is_empty = any(record.get(key, True) in (None, []) for key in ("text", *_CHAT_KEYS))
    return Document("") if is_empty else None
