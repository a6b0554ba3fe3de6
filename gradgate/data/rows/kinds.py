"""The kinds of row that a data file may hold, recognised from their keys."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gradgate.data.rows.messages import (
    Conversation,
    Message,
    is_empty_turn,
    is_trained,
    read_messages,
    turn,
    with_reasoning,
)
from gradgate.data.rows.token_ids import BESIDE_IDS, IDS, TokenIds, read_token_ids
from gradgate.data.rows.tool_calls import read_tools
from gradgate.data.rows.train_flags import TRAIN_FLAGS, is_blank, parse_bool, should_train
from gradgate.formats.row import Object, RowError, check_encodable, excerpt, fold, parse, string

# Of any conversation.
SETTINGS = ("system", "tools", "functions", "chat_template_kwargs", "reasoning")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
REASONING = (
    *("reasoning", "reasoning_content", "reasoning_trace", "thinking", "thought"),
    *("cot", "chain_of_thought", "complex_cot"),
)
LABELS = ("label", "kto_tag")  # in preference data, false for a bad reply

_BAD_LABELS = ("-1", "-1.0", "bad", "undesirable", "rejected")  # besides false
# What a column of reasoning may hold in place of any: an API's setting, a score, or "missing".
_NO_REASONING = re.compile(
    r"minimal|low|medium|x?high|max|auto|adaptive|default|enabled|disabled"
    r"|none|null|nan|#?n/?a|[-+.,\d]+"
)
_EMPTY_THOUGHT = re.compile(r"\A\s*<think>\s*</think>\s*")


@dataclass(frozen=True)
class Completion(Conversation):
    """A prompt and a completion as bare strings, which need no template."""


Row = str | Conversation | TokenIds


@dataclass(frozen=True)
class Kind:
    """A layout of rows, such as Alpaca's: its required `keys`, and how to make turns of them."""

    keys: tuple[str, ...]
    messages: Callable[[Object, list[Object]], list[Message]]  # of the row and its tools
    optional: tuple[str, ...] = ()

    def is_empty(self, row: Object) -> bool:
        return all(is_blank(row.get(key)) for key in (*self.keys, *self.optional))

    def read(self, row: Object) -> Row:
        if self is TOKEN_IDS:
            _check_supervised_text(row)
            return read_token_ids(row)
        if self is not TEXT:
            return conversation_of(row, self)
        text = string(row["text"], '"text"')
        check_encodable(text, '"text"')
        return text


def _field(row: Object, key: str) -> str:
    """A column's text. An integer is accepted too, since answers often are one."""
    return str(row[key]) if type(row[key]) is int else string(row[key], f'"{key}"')


def _json_cell(row: Object, key: str) -> object:
    """A column's list or object, parsed first if a table's cell holds it as JSON."""
    value = row.get(key)
    return parse(value, f'"{key}"') if isinstance(value, str) and value else value


def _exchange(prompt: str, reply: str) -> list[Message]:
    return [turn("user", prompt), turn("assistant", reply)]


def _prompt(row: Object, tools: list[Object]) -> list[Message]:
    """The turns of a prompt/completion row. Replies within the prompt are not trained."""

    def side(key: str, role: str) -> list[Message]:
        value = row[key]
        if isinstance(value, list):
            return read_messages(value, key, tools)
        return [turn(role, _field(row, key))]

    context = [m | {"weight": 0} if is_trained(m) else m for m in side("prompt", "user")]
    return context + side("completion", "assistant")


def _turns(key: str) -> Kind:
    return Kind((key,), lambda row, tools: read_messages(row[key], key, tools))


def _alpaca(prompt: str, reply: str, *inputs: str) -> Kind:
    """A kind with a prompt and a reply. The `inputs` follow the prompt; a history may lead."""

    def messages(row: Object, _: list[Object]) -> list[Message]:
        parts = [_field(row, prompt), *dict.fromkeys(_input(row, key) for key in inputs)]
        pairs = [*_history(row), ("\n\n".join(filter(None, parts)), _field(row, reply))]
        return [message for pair in pairs for message in _exchange(*pair)]

    return Kind((prompt, reply), messages, (*inputs, "history"))


def _history(row: Object) -> list[list[str]]:
    with _with_ignore_hint("history"):
        pairs = _json_cell(row, "history") or []
        if not isinstance(pairs, list) or not all(map(_is_pair, pairs)):
            raise RowError(f'"history" is {excerpt(pairs)}, not a list of [prompt, reply] pairs')
    return pairs


def _input(row: Object, key: str) -> str:
    """The text of an optional column. A list, such as a retriever's passages, is joined."""
    if is_blank(value := row.get(key)):
        return ""
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        return "\n\n".join(value)
    with _with_ignore_hint(key):
        return _field(row, key)


@contextmanager
def _with_ignore_hint(key: str) -> Iterator[None]:
    """Add to a column's error how to ignore it, since it may only happen to have this name."""
    try:
        yield
    except RowError as problem:
        raise RowError(f"{problem}; if it means something else, give --columns {key}=") from None


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


TEXT = Kind(("text",), lambda *_: [])
TOKEN_IDS = Kind((IDS,), lambda *_: [], BESIDE_IDS)
_PROMPT = Kind(("prompt", "completion"), _prompt)
_ALPACA = _alpaca("instruction", "output", "input", "context")
_QUESTION = _alpaca("question", "answer", "context")
_SHAREGPT = _turns("conversations")
# Data sets often carry a flattened copy beside the turns, so the richest kind comes first.
KINDS = (
    TOKEN_IDS,
    _turns("messages"),
    _SHAREGPT,
    _PROMPT,
    _ALPACA,
    _QUESTION,
    _alpaca("instruction", "response", "input", "context"),  # Dolly
    TEXT,
)


def _unanswered(kind: Kind) -> Kind:
    """The kind without its column of replies, which is the second. An empty one stands in."""
    prompt, reply = kind.keys
    return Kind(
        (prompt,), lambda row, tools: kind.messages(row | {reply: ""}, tools), kind.optional
    )


PROMPT_KINDS = (
    *KINDS[:-1],
    *map(_unanswered, (_PROMPT, _ALPACA, _QUESTION)),
    TEXT,
)  # what `generate` answers


def kind_of_row(row: Object, kinds: Sequence[Kind]) -> Kind | None:
    """The first kind whose keys the row has, preferring one whose values are not null or empty."""
    fitting = [kind for kind in kinds if all(key in row for key in kind.keys)]
    filled = [kind for kind in fitting if not kind.is_empty(row)]
    whole = [kind for kind in filled if all(row[key] is not None for key in kind.keys)]
    return next(iter(whole or filled or fitting), None)


def with_system(conversation: Conversation, system: str | None) -> Conversation:
    """The conversation after this system prompt, unless it has its own."""
    if system is None or conversation.messages[0]["role"] == "system":
        return conversation
    messages = [turn("system", system), *conversation.messages]
    return Conversation(messages, conversation.tools, conversation.variables)


def is_excluded(row: Object, kind: Kind) -> bool:
    """Whether a column says not to train the row. A document's weight or loss may be any number."""
    for key in TRAIN_FLAGS:
        if key in row and kind is not TEXT:
            with _with_ignore_hint(key):
                should_train({key: row[key]})
    return any(parse_bool(row[key]) is False for key in TRAIN_FLAGS if key in row)


def conversation_of(row: Object, kind: Kind, needs_reply: bool = True) -> Conversation:
    for key in (*kind.keys, *kind.optional, *SETTINGS, *REASONING):
        check_encodable(row.get(key), f'"{key}"')
    _check_supervised_text(row, LABELS if needs_reply else ())
    tools = read_tools(_tools(row), wrap=kind is _SHAREGPT)
    messages = kind.messages(row, tools)
    if needs_reply and not any(map(is_trained, messages)):
        raise RowError("the conversation has no reply to train on")
    if reasoning := needs_reply and reasoning_column(row):
        _add_reasoning(messages, row, reasoning)
    if row.get("system"):
        system = turn("system", string(row["system"], '"system"'))
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"] != system["content"]:
            raise RowError('"system" and the first turn give different system prompts')

    variables = _json_cell(row, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise RowError(f'"chat_template_kwargs" is {excerpt(variables)}, not an object')
    check_encodable([messages, tools, variables], "JSON inside a string")
    bare = kind is _PROMPT and not any(isinstance(row[key], list) for key in kind.keys)
    shape = Completion if bare and len(messages) == 2 and not (tools or reasoning) else Conversation
    return shape(messages, tools, variables)


def _tools(row: Object) -> object:
    tools = _json_cell(row, "tools") or _json_cell(row, "functions")
    check_encodable(tools, '"tools"')
    return tools


def reasoning_column(row: Object) -> str | None:
    """The first key under which the row holds the text of some reasoning."""

    def is_reasoning(value: object) -> bool:
        if is_blank(value) or parse_bool(value) is not None:
            return False
        return not _NO_REASONING.fullmatch(fold(str(value)))

    return next((key for key in REASONING if key in row and is_reasoning(row[key])), None)


def _add_reasoning(messages: list[Message], row: Object, key: str) -> None:
    """Give the last reply the reasoning in the row's column `key`."""
    reasoning = _input(row, key)
    last = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
    with _with_ignore_hint(key):
        if messages[-1]["role"] == "user":
            raise RowError(f'the row has "{key}", but no reply to its last question')
        messages[last] = _with_column_reasoning(messages[last], reasoning, key)


def _with_column_reasoning(reply: Message, reasoning: str, key: str) -> Message:
    """The reply with the column's reasoning, unless it holds that already, as many do."""
    if (bare := reasoning.strip()).startswith("<think>"):
        reasoning = bare = bare.removeprefix("<think>").removesuffix("</think>").strip()
    own = reply.get("reasoning_content") or reply["content"].rpartition("</think>")[0]
    if own.strip().removeprefix("<think>").strip() not in ("", bare):
        raise RowError(f'"{key}" differs from the reasoning that the reply has')
    if not bare or bare in own or is_empty_turn(reply):
        return reply
    return with_reasoning(reply | {"content": _EMPTY_THOUGHT.sub("", reply["content"])}, reasoning)


def _check_supervised_text(row: Object, labels: Sequence[str] = LABELS) -> None:
    for key in MEDIA:
        if row.get(key) and row[key] != "[]":
            raise RowError(f'the row has "{key}", and only text is trained')
    for key in labels:
        if parse_bool(row.get(key)) is False or fold(str(row.get(key))) in _BAD_LABELS:
            with _with_ignore_hint(key):
                raise RowError(f'"{key}" marks this reply as one to avoid, so remove such rows')
