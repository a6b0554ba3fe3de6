"""The kinds of row that a data file may hold, recognised from their keys."""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gradgate.data.messages import (
    Conversation,
    Message,
    is_trained,
    read_messages,
    read_tools,
    string,
    turn,
)
from gradgate.formats.jsonl import Object, RowError, at_line, excerpt, read_objects
from oracle.spec.errors import GradgateError

_DEEPEST = 64
_SURROGATE = re.compile("[\ud800-\udfff]")
_SETTINGS = ("system", "tools", "functions", "chat_template_kwargs")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_BOOKKEEPING = ("id", "idx", "index", "source", "category", "meta", "metadata")


@dataclass(frozen=True)
class Completion(Conversation):
    """A prompt and a completion as bare strings, which need no template."""


Row = str | Conversation


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row with its line. Empty texts and unknown keys are left out, with a warning."""
    rows = empty = 0
    ignored: dict[str, None] = {}
    for line, found in read_objects(path):
        rows += 1
        with at_line(path, line):
            kind = _kind_of(found)
            row = _text(found) if kind is _TEXT else _conversation(found, kind)
        if kind is not _TEXT:
            known = (*kind.keys, *kind.optional, *_SETTINGS, *_BOOKKEEPING)
            ignored |= {key: None for key in found if key not in known and found[key]}
        if isinstance(row, str) and not row.strip():
            empty += 1
        else:
            yield line, row

    if not rows:
        raise GradgateError(f"{path} holds no rows.")
    if empty == rows:
        raise GradgateError(f"Every row of {path} has an empty text.")
    if empty:
        warnings.warn(f"Left out {empty} of {rows} rows of {path} as empty.", stacklevel=2)
    if ignored:
        warnings.warn(f"The keys {excerpt(list(ignored))} of {path} are not used.", stacklevel=2)


def read_documents(path: Path) -> list[str]:
    """The texts of a file that has only `text` rows."""
    documents = []
    for line, row in read_rows(path):
        if not isinstance(row, str):
            raise GradgateError(f'{path}, line {line}: this is a conversation, not a "text" row.')
        documents.append(row)
    return documents


def has_only_text_rows(path: Path) -> bool:
    for line, found in read_objects(path):
        with at_line(path, line):
            if _kind_of(found) is not _TEXT:
                return False
    return True


@dataclass(frozen=True)
class _Kind:
    keys: tuple[str, ...]
    messages: Callable[[Object], list[Message]]
    optional: tuple[str, ...] = ()


def _field(row: Object, key: str) -> str:
    """Whole numbers are common as answers, and have only one spelling."""
    return str(row[key]) if type(row[key]) is int else string(row[key], f'"{key}"')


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
    history = row.get("history") or []
    if not isinstance(history, list) or not all(map(_is_pair, history)):
        raise RowError(f'"history" is {excerpt(history)}, not a list of [prompt, reply] pairs')
    parts = [_field(row, "instruction"), "" if row.get("input") is None else _field(row, "input")]
    pairs = [*history, ("\n\n".join(filter(None, parts)), _field(row, "output"))]
    return [message for pair in pairs for message in _exchange(*pair)]


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


_TEXT = _Kind(("text",), lambda _: [])
_PROMPT = _Kind(("prompt", "completion"), _prompt)
_SHAREGPT = _Kind(
    ("conversations",), lambda row: read_messages(row["conversations"], "conversations")
)
# Data sets often carry a flattened copy beside the turns, so the richest kind comes first.
_KINDS = (
    _Kind(("messages",), lambda row: read_messages(row["messages"], "messages")),
    _SHAREGPT,
    _PROMPT,
    _Kind(("instruction", "output"), _alpaca, ("input", "history")),
    _Kind(("question", "answer"), _question),
    _TEXT,
)


def _kind_of(row: Object) -> _Kind:
    """A null stands for a missing key, as in a table of mixed rows, unless nothing else fits."""
    for keys in ({key for key, value in row.items() if value is not None}, set(row)):
        for kind in _KINDS:
            if keys.issuperset(kind.keys):
                return kind
    expected = ", ".join("/".join(kind.keys) for kind in _KINDS)
    raise RowError(f"the row has the keys {excerpt(list(row))}, but needs one of {expected}")


def _text(row: Object) -> str:
    text = string(row["text"], '"text"')
    _check_encodable(text, '"text"')
    return text


def _conversation(row: Object, kind: _Kind) -> Conversation:
    for key in (*kind.keys, *kind.optional, *_SETTINGS):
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
    variables = row.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise RowError(f'"chat_template_kwargs" is {excerpt(variables)}, not an object')
    _check_encodable([messages, tools], "JSON inside a string")
    bare = kind is _PROMPT and not any(isinstance(row[key], list) for key in kind.keys)
    shape = Completion if bare and len(messages) == 2 and not tools else Conversation
    return shape(messages, tools, variables)


def _check_supervised_text(row: Object) -> None:
    for key in _MEDIA:
        if row.get(key):
            raise RowError(f'the row has "{key}", and only text is trained')
    for key in ("label", "kto_tag"):
        if row.get(key) is False:
            raise RowError(f'"{key}" marks this reply as one to avoid; remove such rows')


def _check_encodable(value: object, what: str, depth: int = 0) -> None:
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise RowError(f"{what} holds {excerpt(half[0])}, half of a surrogate pair")
    elif isinstance(value, list | dict):
        if depth == _DEEPEST:
            raise RowError(f"{what} is nested more than {_DEEPEST} deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_encodable(item, what, depth + 1)
