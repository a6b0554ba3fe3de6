"""Encoding prompts of any kind: texts, conversations and token ids."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from gradgate.data.chat.chat import THINKING, Chat, chat_for
from gradgate.data.rows.kinds import with_system
from gradgate.data.rows.messages import Conversation, read_messages, turn
from gradgate.data.rows.tool_calls import read_tools
from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK
from gradgate.formats.row import RowError
from gradgate.inference import LazyModel
from gradgate.options.inference import GenerateOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer, has_tokenizer, tokenizer_for


class Prompt(NamedTuple):
    ids: Sequence[int]
    is_chat: bool  # whether a reply follows, rather than more of a text
    history: int = 0  # how many of the ids stand before the reply's header, if that was asked


class Encoder:
    """Makes a model's prompts, laid out as the options say. `day` is the template's today."""

    def __init__(self, model: LazyModel, options: GenerateOptions) -> None:
        self._model, self._options = model, options
        self.has_text = bool(options.tokenizer or has_tokenizer(model.source))
        self.day: datetime | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        choice = self._options.tokenizer
        return tokenizer_for(self._model.source, choice) if choice else self._model.tokenizer

    @cached_property
    def chat(self) -> Chat:
        if self._options.tokenizer or self._options.chat_template:
            return chat_for(self._model.source, self.tokenizer, self._options.chat_template)
        return self._model.chat

    @property
    def chats(self) -> bool:
        """Whether a string is a user's turn, rather than a text to continue."""
        if self._options.chat is not None:
            return self._options.chat
        return self.chat.is_own or LEARNT_FALLBACK in self._model.source.model_files

    def encode(self, prompt: Any, marks_history: bool = False) -> Prompt:
        """Make a prompt of a string, a list of turns or a list of token ids."""
        try:
            return self.encode_row(_plain(prompt), marks_history)
        except RowError as problem:
            raise GradgateError(f"Cannot make a prompt: {problem}.") from None

    def encode_row(self, prompt: Any, marks_history: bool = False) -> Prompt:
        """Like `encode`, for a conversation too. What the template refuses is a RowError."""
        if isinstance(prompt, Conversation):
            return self._conversation(prompt, marks_history)
        if isinstance(prompt, str):
            if self.chats:
                return self.encode_row([turn("user", prompt)], marks_history)
            return self.text(prompt)
        items = list(prompt) if _is_list(prompt) else []
        if items and all(isinstance(item, Mapping) for item in items):
            _valid("".join(str(item.get("content")) for item in items))
            turns = read_messages(list(map(dict, items)), "prompt", self._tools)
            return self._conversation(Conversation(turns), marks_history)
        if not items or not ({*map(type, items)} == {int} or all(map(_is_token, items))):
            raise GradgateError(
                "A prompt must be a string, a list of turns or a list of token ids, not "
                f"{reprlib.repr(prompt)}."
            )
        size = self._model.source.config.vocab_size
        if outside := [token for token in items if not 0 <= token < size]:
            raise GradgateError(
                f"A prompt has token {outside[0]}, but the model's are 0 to {size - 1}."
            )
        return Prompt(list(map(int, items)), self.has_text and self.chats)

    def text(self, prompt: str) -> Prompt:
        """Make a prompt of a text to continue."""
        options = self._options
        given = {
            "--chat-template": options.chat_template,
            "--system": options.system,
            "--thinking": options.thinking or None,
            "--template-option": options.template_option or None,
        }
        if flags := [flag for flag, value in given.items() if value is not None]:
            raise GradgateError(
                f"{flags[0]} is for a chat, but this would continue text; give --chat."
            )
        return Prompt(encode_text(_valid(prompt), self.tokenizer), is_chat=False)

    def _conversation(self, given: Conversation, marks_history: bool) -> Prompt:
        given = with_system(given, self._system)
        variables = {**given.variables, **self._variables}
        whole = replace(given, tools=given.tools or self._tools, variables=variables)
        ids, history = self.chat.encode_prompt(whole, self.day), []
        if marks_history:
            with suppress(RowError):  # then the next turn only takes longer
                history = self.chat.encode_prompt(whole, self.day, generation_prompt=False)
        shared = (n for n, pair in enumerate(zip(ids, history, strict=False)) if pair[0] != pair[1])
        return Prompt(ids, True, next(shared, min(len(ids), len(history))))

    @cached_property
    def _variables(self) -> dict[str, Any]:
        variables = self._options.template_variables
        _valid(json.dumps(variables, ensure_ascii=False))
        variables.pop("tools", None)
        thinking = self._options.thinking
        return variables if thinking is None else variables | {THINKING: thinking}

    @cached_property
    def _tools(self) -> list[dict[str, Any]]:
        try:
            return read_tools(self._options.template_variables.get("tools"), wrap=False)
        except RowError as problem:
            raise GradgateError(f"In --template-option, {problem}.") from None

    @cached_property
    def _system(self) -> str | None:
        given = self._options.system
        system = self._model.run_option("system") if given is None else given
        return system and _valid(system)


def listed(prompts: Any) -> list[Any]:
    """The prompts as a list. A lone prompt counts as a list of one."""
    prompts = _plain(prompts)
    found = list(prompts) if _is_list(prompts) else [prompts]
    return [found] if found and isinstance(found[0], Mapping | Integral) else found


def encode_text(prompt: str, tokenizer: Tokenizer) -> list[int]:
    """The ids of a text to continue. If there are none, not even a BOS, a line break stands in."""
    ids, start = tokenizer.encode(prompt).tolist(), tokenizer.start_of_text
    ids = ids if ids[: len(start)] == start else start + ids
    if ids := ids or tokenizer.encode("\n").tolist():
        return ids
    if tokenizer.end_of_text is None:
        raise GradgateError("The tokenizer finds no token in the prompt; give --prompt some text.")
    return [tokenizer.end_of_text]


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise GradgateError("The prompt is not valid UTF-8.") from None
    return text


def _plain(value: Any) -> Any:
    """Convert an array or a tensor to lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_token(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, Integral)
