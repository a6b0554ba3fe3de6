"""Adapting tool use to one syntax: the template's own, or else tags in plain turns.

Made-up conversations show once what a template can write and what it demands. Every conversation
is then brought into that form, so that none needs another syntax.
"""

import hashlib
import json
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, product

from gradgate.data.chat.renderer import Renderer
from gradgate.data.chat.replies import LISTING_KEYS, PREFIX, placeholder
from gradgate.data.chat.structure import Structure, Turn
from gradgate.data.rows.messages import Conversation, Message, turn, without_copies
from gradgate.formats.row import Object, RowError

_NO_PARAMETERS = {"type": "object", "properties": {}}
_ID = re.compile("[a-zA-Z0-9]{9}")  # Mistral's
_ID_LETTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class ToolSyntax:
    """What a template can write of tool use, and in which form it takes it."""

    lists_tools: bool
    listing_key: str | None = None  # of the system turn, if the template takes the tools only there
    writes_calls: bool = False  # and their results
    needs_envelopes: bool = False  # {"type": "function", "function": ...} around each tool
    needs_ids: bool = False
    needs_json: bool = False  # arguments as a string
    is_serial: bool = False  # it takes one call in a reply
    gap: str | None = None  # between a reply's text and its calls, if the template drops the text

    @classmethod
    def of(cls, renderer: Renderer) -> "ToolSyntax":
        """Infer it by rendering made-up conversations."""
        tool = {"name": placeholder(0), "description": "", "parameters": _NO_PARAMETERS}
        bare = Conversation(
            [turn("user", placeholder(1)), turn("assistant", placeholder(2))], [tool]
        )
        lists = renderer.writes(placeholder(0), _with_envelopes(bare))
        keys = (k for k in LISTING_KEYS if renderer.writes(placeholder(0), _with_listing(bare, k)))
        plain = cls(
            lists,
            listing_key=None if lists else next(keys, None),
            needs_envelopes=lists and not renderer.writes(placeholder(0), bare),
        )

        def reply(syntax: ToolSyntax, has_content: bool, calls: int) -> str | None:
            """How such a reply comes out, if it does in a round of tool use."""
            round_ = [Turn("assistant", has_content, calls), *[Turn("tool")] * calls]
            structure = Structure((Turn("user"), *round_, Turn("assistant")), has_tools=True)
            try:
                written, replies = structure.checked(renderer, syntax.adapt).whole
            except RowError:
                return None
            return written.text[slice(*replies[0])]

        for needs_ids, needs_json in product((False, True), repeat=2):
            own = replace(plain, writes_calls=True, needs_ids=needs_ids, needs_json=needs_json)
            if call := reply(own, False, 1):
                gap = "" if call.startswith(("<", "[")) else "\n\n"
                own = replace(own, needs_ids=needs_ids or _pairs_by_ids(renderer, own))
                own = replace(own, is_serial=not reply(own, False, 2))
                return own if reply(own, True, 1) else replace(own, gap=gap)
        return plain

    def spells_out(self, structure: Structure) -> bool:
        """Whether some of such a conversation's tool use has to go into plain turns."""
        return (structure.has_tools and not self.lists_tools) or (
            structure.has_calls and not self.writes_calls
        )

    def adapt(self, conversation: Conversation) -> Conversation:
        """The conversation as the template can write it."""
        if self.needs_envelopes:
            conversation = _with_envelopes(conversation)
        if conversation.tools and not self.lists_tools:
            conversation = _with_listing(conversation, self.listing_key)
        messages = conversation.messages
        if not self.writes_calls:
            messages = [*_with_calls_as_text(messages)]
        if self.is_serial:
            messages = [*_one_call_each(messages)]
        if self.needs_ids:
            messages = [*_with_ids(messages)]
        return replace(conversation, messages=[*map(self._adapt_calls, messages)])

    def _adapt_calls(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        if self.needs_json:
            message = message | {"tool_calls": [*map(_with_json, calls)]}
        if self.gap is not None and (text := message["content"].strip()):
            message = message | {PREFIX: text + self.gap, "content": ""}
        return message


def _pairs_by_ids(renderer: Renderer, syntax: ToolSyntax) -> bool:
    """Whether the template finds a result's call by ids that it does not write, as Gemma 4's."""
    calls = [{"function": {"name": placeholder(n), "arguments": {}}} for n in (0, 1)]
    turns = [turn("user", placeholder(2)), turn("assistant", "") | {"tool_calls": calls}]
    turns += [turn("tool", placeholder(n)) for n in (3, 4)]
    probes = [replace(syntax, needs_ids=ids).adapt(Conversation(turns)) for ids in (False, True)]
    with suppress(RowError):
        without, with_ids = (renderer.render(probe, True) for probe in probes)
        return without != with_ids and probes[1].messages[1]["tool_calls"][0]["id"] not in with_ids
    return False


def _with_envelopes(conversation: Conversation) -> Conversation:
    tools = conversation.tools
    wrapped = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    return replace(conversation, tools=wrapped)


def _with_json(call: Object) -> Object:
    function = call["function"]
    return call | {"function": function | {"arguments": _json(function["arguments"])}}


def _rounds(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Yield each turn, with the tool results that answer its calls."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        calls = message.get("tool_calls", ())
        results: list[Message] = []
        while len(results) < len(calls) and at < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            at += 1
        yield message, results


def _answers(calls: list[Object], results: list[Message]) -> list[int]:
    """The number of each result's call: by their ids if those tell, or else by their order."""
    numbers = {str(call["id"]): number for number, call in enumerate(calls) if "id" in call}
    found = [numbers.get(str(result.get("tool_call_id")), -1) for result in results]
    return found if len({*found} - {-1}) == len(results) else [*range(len(results))]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Split parallel calls into a reply for each, followed by its result."""
    for message, results in _rounds(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            yield from (message, *results)
            continue
        answers = dict(zip(_answers(calls, results), results, strict=True))
        silent = without_copies(message) | {"content": ""}
        silent.pop("reasoning_content", None)
        for number, call in enumerate(calls):
            yield (silent if number else message) | {"tool_calls": [call]}
            if number in answers:
                yield answers[number]


def _with_ids(messages: list[Message]) -> Iterator[Message]:
    """Give calls and results unique ids of nine letters and digits, unless they have such."""
    for at, (message, results) in enumerate(_rounds(messages)):
        if message["role"] == "tool":  # it answers no call
            message = message | {"tool_call_id": _id(message.get("tool_call_id"), [at, message])}
        if not (calls := message.get("tool_calls")):
            yield message
            continue
        ids = [_id(call.get("id"), [at, n, call["function"]]) for n, call in enumerate(calls)]
        yield message | {"tool_calls": [c | {"id": i} for c, i in zip(calls, ids, strict=True)]}
        for result, number in zip(results, _answers(calls, results), strict=True):
            yield result | {"tool_call_id": ids[number]}


def _id(given: object, seed: object) -> str:
    if isinstance(given, str) and _ID.fullmatch(given):
        return given
    digest = hashlib.sha256(ascii([given, seed]).encode()).digest()
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest[:9])


def _with_listing(conversation: Conversation, key: str | None) -> Conversation:
    """Move the list of tools into the system turn: under this key, or else into its text."""
    messages, tools = list(conversation.messages), conversation.tools
    prompt = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
    if key:
        system = turn("system", prompt) | {key: _json(tools)}
    else:
        listing = _tagged("tools", "\n".join(map(_json, tools)))
        system = turn("system", f"{prompt}\n\n{listing}" if prompt else listing)
    return replace(conversation, messages=[system, *messages], tools=[])


def _with_calls_as_text(messages: list[Message]) -> Iterator[Message]:
    """Move calls into their reply's text, and results into a user's turn."""
    for are_results, turns in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (_tagged("tool_response", message["content"]) for message in turns)
            yield turn("user", "\n".join(results))
        else:
            yield from map(_as_text, turns)


def _as_text(message: Message) -> Message:
    calls = [_tagged("tool_call", _json(c["function"])) for c in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
