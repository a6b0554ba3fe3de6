"""The turns of a conversation, from the spellings of data sets to the one that templates read."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gradgate.formats.row import Object, RowError, excerpt, fold, folded, parse

Message = Object  # role and content, and perhaps tool_calls, reasoning_content, name and the like

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SWITCHES = ("weight", "train", "training", "loss", "loss_mask")  # 0 or false: do not train it
_IN_A_TURN = {"role", "from", "content", "value", "name", "tool_calls", "function_call"}
_IN_A_TURN |= {"tool_call_id", *_REASONING, *_SWITCHES}
_TEXTS = ("text", "input_text", "output_text")  # the types of a part
_IN_A_PART = ("type", "text")
_IN_A_CALL = ("id", "type", "function", "name", "description", "arguments", "parameters")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Object] = field(default_factory=list)
    variables: Mapping[str, Any] = field(default_factory=dict)  # further ones for the template

    @property
    def replies(self) -> list[Message]:
        return [message for message in self.messages if message["role"] == "assistant"]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(key, 1) for key in _SWITCHES)


def without_copies(message: Message) -> Message:
    """Reasoning is there under several names, since templates differ in which they read."""
    return {key: value for key, value in message.items() if key not in _REASONING[1:]}


def string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"{what} is {excerpt(value)}, not a string")
    return value


def read_messages(value: object, key: str) -> list[Message]:
    messages = []
    for number, found in enumerate(_objects(value, f'"{key}"'), 1):
        try:
            messages.append(_message(found))
        except RowError as problem:
            raise RowError(f'in turn {number} of "{key}", {problem}') from None
    return messages


def read_tools(value: object, wrap: bool) -> list[Object]:
    """With `wrap`, a bare function gets the envelope that templates were trained with."""
    return [_function(tool, wrap) for tool in _objects(value or [], '"tools"')]


def _message(found: Object) -> Message:
    message = {key: value for key, value in folded(found, _IN_A_TURN).items() if value is not None}
    role_key, content_key = ("from", "value") if "from" in message else ("role", "content")
    if role_key not in message:
        raise RowError(f'there is no "role" or "from", only {excerpt(list(message))}')
    speaker = fold(string(message.pop(role_key), f'"{role_key}"'))
    if speaker not in _ROLES:
        raise RowError(f"the role {excerpt(speaker)} is none of system, user, assistant and tool")
    role, content = _ROLES[speaker], message.pop(content_key, None)

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    reasoning = next((message[key] for key in _REASONING if message.get(key)), None)
    if (calls or reasoning) and role != "assistant":
        raise RowError(f"a {role} turn has tool calls or reasoning, which only replies can have")
    if calls:
        message["tool_calls"] = [_call(call) for call in _objects(calls, "the tool call")]
    if reasoning:
        message["reasoning_content"] = message["thinking"] = string(reasoning, "the reasoning")
    else:
        message.pop("reasoning_content", None)  # an empty one would hide a <think> in the content
    if content is None and not (message.get("tool_calls") or reasoning):
        raise RowError(f'"{content_key}" is missing or null')
    _check_switches(message)
    return message | turn(role, "" if content is None else _text(content, content_key, role))


def _text(content: object, key: str, role: str) -> str:
    parts: list[Any] = content if isinstance(content, list) else [None]
    parts = [folded(part, _IN_A_PART) if isinstance(part, dict) else part for part in parts]
    typed = all(isinstance(part, dict) and "type" in part for part in parts)
    others = [p["type"] for p in parts if fold(str(p["type"])) not in _TEXTS] if typed else []
    if role == "tool" and not isinstance(content, str) and (others or not typed or not parts):
        return json.dumps(content, ensure_ascii=False)
    if others:
        raise RowError(f'"{key}" has a part of type {excerpt(others[0])}, and only text is trained')
    if typed:
        return "".join(string(part.get("text"), 'a part\'s "text"') for part in parts)
    return string(content, f'"{key}"')


def _call(call: Object) -> Object:
    """Templates expect the arguments as an object, where OpenAI's files hold a string of JSON."""
    call = _function(call, wrap=True)
    function = call["function"]
    name = string(function.get("name"), 'a tool call\'s "name"')
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = parse(arguments, 'a tool call\'s "arguments"')
    if not isinstance(arguments, dict):
        raise RowError(f'a tool call\'s "arguments" is {excerpt(arguments)}, not an object')
    return call | _enveloped({"name": name, "arguments": arguments})


def _function(found: Object, wrap: bool) -> Object:
    """A tool or a call to one. The keys inside its parameters are the user's, and stay."""
    found = folded(found, _IN_A_CALL)
    if isinstance(found.get("function"), dict):
        return found | {"function": folded(found["function"], _IN_A_CALL)}
    return _enveloped(found) if wrap else found


def _enveloped(function: Object) -> Object:
    return {"type": "function", "function": function}


def _objects(value: object, what: str) -> list[Object]:
    """A list of objects. One alone will do, and so will a string of JSON, as tables store them."""
    if isinstance(value, str):
        value = parse(value, what)
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        with suppress(ValueError):  # Hugging Face's Sequence stores a list for each key
            return [dict(zip(value, v, strict=True)) for v in zip(*value.values(), strict=True)]
    found = [value] if isinstance(value, dict) else value
    if not isinstance(found, list) or not all(isinstance(item, dict) for item in found):
        raise RowError(f"{what} is {excerpt(value)}, not a list of objects")
    return found


def _check_switches(message: Message) -> None:
    for key in _SWITCHES:
        if message.get(key, 0) not in (0, 1):
            raise RowError(f'"{key}" is {excerpt(message[key])}, but it can only be 0 or 1')
