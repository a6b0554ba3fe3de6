"""Conversations, and normalising the turns of data sets to the form that templates read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gradgate.data.rows.content import Content, read_content
from gradgate.data.rows.tool_calls import read_calls
from gradgate.data.rows.train_flags import TRAIN_FLAGS, refuse_unknown_masks, should_train
from gradgate.formats.row import Object, RowError, excerpt, fold, folded, objects, string

Message = Object  # role and content, and perhaps tool_calls, reasoning_content, name and the like

WRITTEN_CALLS = "function_calls"  # a reply's calls as one string, which OLMo's templates take

_CALLERS = ("function_call", "tool_call")  # roles whose content is a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "environment"), "tool"),
    **dict.fromkeys(("function_response", "tool_response", "tool_result"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_IN_A_TURN = {"role", "from", "content", "value", "name", "tool_calls", "function_call"}
_IN_A_TURN |= {"tool_call_id", *_REASONING, *TRAIN_FLAGS}
_NOTHING = re.compile(r"[\s\u200b\ufeff]*+(<think>\s*</think>\s*)?")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Object] = field(default_factory=list)
    variables: Mapping[str, Any] = field(default_factory=dict)  # further ones for the template

    @property
    def replies(self) -> list[Message]:
        return [message for message in self.messages if message["role"] == "assistant"]

    @property
    def uses_tools(self) -> bool:
        """Whether it lists tools, or a turn is a call or a result."""
        turns = self.messages
        return bool(self.tools) or any(m["role"] == "tool" or m.get("tool_calls") for m in turns)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def without_copies(message: Message) -> Message:
    """The message with its reasoning under one key, not all those that templates may read."""
    return {key: value for key, value in message.items() if key not in _REASONING[1:]}


def with_reasoning(reply: Message, reasoning: str) -> Message:
    return reply | dict.fromkeys(_REASONING[:2], reasoning)


def is_empty_turn(message: Message) -> bool:
    """Whether the message has no text, reasoning or tool call."""
    is_blank = _NOTHING.fullmatch(message["content"] + message.get("reasoning_content", ""))
    return bool(is_blank) and not (message.get("tool_calls") or message.get(WRITTEN_CALLS))


def without_empty_replies(conversation: Conversation) -> Conversation | None:
    """The conversation with its empty replies untrained, or None if it trains no other."""
    messages = [m | {"weight": 0} if is_empty_reply(m) else m for m in conversation.messages]
    while messages and not is_trained(messages[-1]):
        messages.pop()
    return replace(conversation, messages=messages) if messages else None


def is_empty_reply(message: Message) -> bool:
    return is_trained(message) and is_empty_turn(message)


def read_messages(value: object, key: str, tools: Sequence[Object] = ()) -> list[Message]:
    """Normalise a column's turns. One that is flagged as not trained gets "weight" 0."""
    messages: list[Message] = []
    for number, found in enumerate(objects(value, f'"{key}"'), 1):
        try:
            for message, is_call in _turns(found, tools):
                if is_call and messages and _continues(messages[-1], message):
                    calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                    messages[-1]["tool_calls"] = calls
                else:
                    messages.append(message)
        except RowError as problem:
            raise RowError(f'in turn {number} of "{key}", {problem}') from None
    return messages


def _continues(last: Message, call: Message) -> bool:
    """Whether a turn that is only a call joins the reply before it, whose weight then counts."""
    follows_suit = "tool_calls" in last and "weight" not in call
    is_alike = follows_suit or is_trained(last) == is_trained(call)
    return last["role"] == "assistant" and is_alike and "reasoning_content" not in call


def _turns(found: Object, tools: Sequence[Object]) -> Iterator[tuple[Message, bool]]:
    """Yield any tool results within the turn, then the turn, each with whether it is a call."""
    message = {key: value for key, value in folded(found, _IN_A_TURN).items() if value is not None}
    role_key, content_key = ("from", "value") if "from" in message else ("role", "content")
    speaker = _speaker(message, role_key)
    role, given = _ROLES[speaker], message.pop(content_key, None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker in _CALLERS and not calls:
        calls, given = given, None
    content = Content() if given is None else read_content(given, content_key, role)

    calls = (read_calls(calls, tools) if calls else []) or read_calls(content.calls, tools)
    reasoning = next((message[key] for key in _REASONING if message.get(key)), content.reasoning)
    message.pop("reasoning_content", None)  # an empty one would hide a <think> in the content
    if (calls or reasoning) and role != "assistant":
        raise RowError(f"a {role} turn has tool calls or reasoning, which only replies can have")
    if (content.results or message.get("tool_responses")) and role == "assistant":
        raise RowError("a reply holds a tool's result, which needs a turn of its own")
    if given is None and not (calls or reasoning or message.get(WRITTEN_CALLS)):
        raise RowError(f'"{content_key}" is missing or null')
    if speaker in _CALLERS and len(calls) == 1 and "tool_call_id" in message:
        calls[0].setdefault("id", message.pop("tool_call_id"))
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        message = with_reasoning(message, string(reasoning, "the reasoning"))

    for result in content.results:
        yield from _turns(result, tools)
    if content.text or not content.results:
        is_call = speaker in _CALLERS and bool(calls) and not content.text
        yield _with_weight(message) | turn(role, content.text), is_call


def _speaker(message: Message, key: str) -> str:
    """Remove the turn's role, and return it in the data's own word, in lower case."""
    if key not in message:
        raise RowError(f'there is no "role" or "from", only {excerpt(list(message))}')
    speaker = fold(string(message.pop(key), f'"{key}"'))
    if speaker not in _ROLES:
        raise RowError(f"the role {excerpt(speaker)} is none of system, user, assistant and tool")
    return speaker


def _with_weight(message: Message) -> Message:
    """The message with all its train flags replaced by one "weight" of 0 or 1."""
    if not message:
        return message
    refuse_unknown_masks(message)
    rest = {key: value for key, value in message.items() if key not in TRAIN_FLAGS}
    return rest if (state := should_train(message)) is None else rest | {"weight": int(state)}
