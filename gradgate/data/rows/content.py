"""A turn's content: a string, or typed parts as OpenAI, Anthropic and LLaMA-Factory write them."""

import json
from dataclasses import dataclass, field

from gradgate.data.rows.train_flags import TRAIN_FLAGS, refuse_unknown_masks, should_train
from gradgate.formats.row import Object, RowError, excerpt, fold, folded, objects, string

_TEXTS = ("text", "input_text", "output_text")
_THOUGHTS = ("reasoning", "thinking")
_CALLS = ("tool_call", "function_call", "tool_use")
_RESULT = "tool_result"
_IN_A_PART = {"type", "text", "value", "content", *_THOUGHTS, *TRAIN_FLAGS}


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Object] = field(default_factory=list)
    results: list[Object] = field(default_factory=list)  # tools' turns, held within another's


def read_content(value: object, key: str, role: str) -> Content:
    """Split a turn's content into text, reasoning, calls and results. A tool's may be any JSON."""
    parts = _typed_parts(value)
    if role == "tool" and not isinstance(value, str):
        if not parts or any(part["type"] not in (*_TEXTS, _RESULT) for part in parts):
            return Content(json.dumps(value, ensure_ascii=False))
    elif parts is None:
        return Content(string(value, f'"{key}"'))
    content = Content()
    for part in parts or ():
        refuse_unknown_masks(part)
        if should_train(part) is False and role == "assistant":
            raise RowError(
                f'a part of "{key}" is masked, but a reply is trained whole or not at all'
            )
        _add(content, part, key)
    return content


def _typed_parts(value: object) -> list[Object] | None:
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        return None
    parts = [folded(part, _IN_A_PART) for part in value]
    if not all("type" in part for part in parts):
        return None
    return [part | {"type": fold(str(part["type"]))} for part in parts]


def _add(content: Content, part: Object, key: str) -> None:
    if part["type"] in _TEXTS:
        content.text += string(_first(part, "text", "value"), 'a part\'s "text"')
    elif part["type"] in _THOUGHTS:
        content.reasoning += string(_first(part, *_THOUGHTS, "text", "value"), "the reasoning")
    elif part["type"] in _CALLS:
        bare = {"arguments": part.get("input")} | part
        calls = objects(_first(part, "value", part["type"]) or bare, "the tool call")
        identity = _first(part, "id", "tool_call_id", "call_id")
        content.calls += [call | {"id": call.get("id") or identity} for call in calls]
    elif part["type"] == _RESULT:
        result = _first(part, "content", "value", "text")
        identity = _first(part, "tool_use_id", "tool_call_id")
        content.results.append(
            {"role": "tool", "content": "" if result is None else result, "tool_call_id": identity}
        )
    else:
        kind = excerpt(part["type"])
        raise RowError(f'"{key}" has a part of type {kind}, and only text is trained')


def _first(part: Object, *keys: str) -> object:
    return next((part[key] for key in keys if part.get(key) is not None), None)
