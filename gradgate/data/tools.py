"""Tool use spelled out as ordinary turns, for templates that know no tools."""

import json
from dataclasses import replace
from itertools import groupby

from gradgate.data.messages import Conversation, Message, turn
from gradgate.formats.row import Object


def with_tools_as_text(conversation: Conversation) -> Conversation:
    """Tools join the system prompt, calls join their reply, and results become a user's turn."""
    messages: list[Message] = []
    for are_results, turns in groupby(conversation.messages, lambda m: m["role"] == "tool"):
        if are_results:
            results = (_tagged("tool_response", message["content"]) for message in turns)
            messages.append(turn("user", "\n".join(results)))
        else:
            messages += map(_as_text, turns)
    if conversation.tools:
        listing = _tagged("tools", "\n".join(map(_json, conversation.tools)))
        prompt = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        messages.insert(0, turn("system", f"{prompt}\n\n{listing}" if prompt else listing))
    return replace(conversation, messages=messages, tools=[])


def _as_text(message: Message) -> Message:
    calls = [_tagged("tool_call", _json(c["function"])) for c in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Object) -> str:
    return json.dumps(value, ensure_ascii=False)
