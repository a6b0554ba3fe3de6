"""The kinds of row that a data file may hold, recognised from their keys."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradgate.data.messages import (
    Conversation,
    Message,
    is_trained,
    read_messages,
    read_tools,
    string,
    turn,
)
from gradgate.formats.row import DEEPEST, Object, RowError, excerpt, parse

SETTINGS = ("system", "tools", "functions", "chat_template_kwargs")  # of any conversation
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
VERDICTS = ("label", "kto_tag")  # in preference data, false for a bad reply

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Completion(Conversation):
    """A prompt and a completion as bare strings, which need no template."""


Row = str | Conversation


@dataclass(frozen=True)
class Kind:
    """A row of this kind has all the `keys`, and `messages` makes its turns of them."""

    keys: tuple[str, ...]
    messages: Callable[[Object], list[Message]]
    optional: tuple[str, ...] = ()

    def is_empty(self, row: Object) -> bool:
        values = (row.get(key) for key in (*self.keys, *self.optional))
        return all(not v.strip() if isinstance(v, str) else v in (None, []) for v in values)

    def read(self, row: Object) -> Row:
        if self is not TEXT:
            return _conversation(row, self)
        text = string(row["text"], '"text"')
        _check_encodable(text, '"text"')
        return text


def _field(row: Object, key: str) -> str:
    """Whole numbers are common as answers, and have only one spelling."""
    return str(row[key]) if type(row[key]) is int else string(row[key], f'"{key}"')


def _inner(row: Object, key: str) -> object:
    """A list or an object, which a table's cell holds as JSON."""
    value = row.get(key)
    return parse(value, f'"{key}"') if isinstance(value, str) and value else value


def _exchange(prompt: str, reply: str) -> list[Message]:
    return [turn("user", prompt), turn("assistant", reply)]


def _question(row: Object) -> list[Message]:
    return _exchange(_field(row, "question"), _field(row, "answer"))


def _prompt(row: Object) -> list[Message]:
    """Replies within the prompt are context, and only the completion's are trained."""

    def side(key: str, role: str) -> list[Message]:
        value = row[key]
        return (
            read_messages(value, key) if isinstance(value, list) else [turn(role, _field(row, key))]
        )

    context = [m | {"weight": 0} if is_trained(m) else m for m in side("prompt", "user")]
    return context + side("completion", "assistant")


def _alpaca(row: Object) -> list[Message]:
    history = _inner(row, "history") or []
    if not isinstance(history, list) or not all(map(_is_pair, history)):
        raise RowError(f'"history" is {excerpt(history)}, not a list of [prompt, reply] pairs')
    parts = [_field(row, "instruction"), "" if row.get("input") is None else _field(row, "input")]
    pairs = [*history, ("\n\n".join(filter(None, parts)), _field(row, "output"))]
    return [message for pair in pairs for message in _exchange(*pair)]


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


TEXT = Kind(("text",), lambda _: [])
_PROMPT = Kind(("prompt", "completion"), _prompt)
_SHAREGPT = Kind(
    ("conversations",), lambda row: read_messages(row["conversations"], "conversations")
)
# Data sets often carry a flattened copy beside the turns, so the richest kind comes first.
KINDS = (
    Kind(("messages",), lambda row: read_messages(row["messages"], "messages")),
    _SHAREGPT,
    _PROMPT,
    Kind(("instruction", "output"), _alpaca, ("input", "history")),
    Kind(("question", "answer"), _question),
    TEXT,
)


def kind_of_row(row: Object, kinds: Sequence[Kind]) -> Kind | None:
    """In a table of mixed rows, nulls and empty cells stand for missing keys, if any kind fits."""
    fitting = [kind for kind in kinds if all(key in row for key in kind.keys)]
    filled = [kind for kind in fitting if not kind.is_empty(row)]
    whole = [kind for kind in filled if all(row[key] is not None for key in kind.keys)]
    return next(iter(whole or filled or fitting), None)


def _conversation(row: Object, kind: Kind) -> Conversation:
    for key in (*kind.keys, *kind.optional, *SETTINGS):
        _check_encodable(row.get(key), f'"{key}"')
    _check_supervised_text(row)
    messages = kind.messages(row)
    if not any(map(is_trained, messages)):
        raise RowError("the conversation has no reply to train on")
    if row.get("system"):
        system = turn("system", string(row["system"], '"system"'))
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"] != system["content"]:
            raise RowError('"system" and the first turn give different system prompts')

    tools = read_tools(row.get("tools") or row.get("functions"), wrap=kind is _SHAREGPT)
    variables = _inner(row, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise RowError(f'"chat_template_kwargs" is {excerpt(variables)}, not an object')
    _check_encodable([messages, tools, variables], "JSON inside a string")
    bare = kind is _PROMPT and not any(isinstance(row[key], list) for key in kind.keys)
    shape = Completion if bare and len(messages) == 2 and not tools else Conversation
    return shape(messages, tools, variables)


def _check_supervised_text(row: Object) -> None:
    for key in MEDIA:
        if row.get(key) and row[key] != "[]":
            raise RowError(f'the row has "{key}", and only text is trained')
    for key in VERDICTS:
        if str(row.get(key)).lower() == "false":
            raise RowError(f'"{key}" marks this reply as one to avoid; remove such rows')


def _check_encodable(value: object, what: str, depth: int = 0) -> None:
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise RowError(f"{what} holds {excerpt(half[0])}, half of a surrogate pair")
    elif isinstance(value, list | dict):
        if depth == DEEPEST:
            raise RowError(f"{what} is nested more than {DEEPEST} deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_encodable(item, what, depth + 1)
