"""From prompts of any kind to their completions."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gradgate.data.chat.chat import Chat, chat_for
from gradgate.data.rows.messages import read_messages, turn
from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK, stop_ids
from gradgate.formats.row import RowError
from gradgate.generation.context import Context, context_for
from gradgate.generation.sampler import Sampler
from gradgate.generation.writer import Writer
from gradgate.inference import LazyModel, default_window
from gradgate.options.inference import REPLY_TOKENS, TEXT_TOKENS, GenerateOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer, has_tokenizer, tokenizer_for
from gradgate.training.config_file import options_of_run


@dataclass(frozen=True)
class Completion:
    """What a model wrote after a prompt. `stopped` says whether it ended before the token limit.

    `ids` are all the sampled tokens, with the one that ended the text. `logprobs` are the model's
    own for them, before temperature and top-p. `text` is empty if the model has no tokenizer.
    """

    text: str
    ids: list[int]
    logprobs: list[float]
    stopped: bool


class Prompt(NamedTuple):
    ids: list[int]
    is_chat: bool  # whether a reply follows, rather than more of a text


class Generator:
    """Encodes prompts and samples what follows them. The weights are loaded for the first token."""

    def __init__(self, model: LazyModel, options: GenerateOptions) -> None:
        self._model, self._options = model, options
        self._rng = np.random.default_rng(options.seed)
        self._has_text = bool(options.tokenizer or has_tokenizer(model.source))

    @property
    def chats(self) -> bool:
        """Whether a string is a user's turn, rather than a text to continue."""
        if self._options.chat is not None:
            return self._options.chat
        return self._chat.is_own or LEARNT_FALLBACK in self._model.source.model_files

    def encode(self, prompt: Any) -> Prompt:
        """Make a prompt of a string, a list of turns or a list of token ids."""
        options, prompt = self._options, _plain(prompt)
        if isinstance(prompt, str):
            if self.chats:
                return self.encode([turn("user", prompt)])
            given = {
                "--chat-template": options.chat_template,
                "--system": options.system,
                "--thinking": options.thinking or None,
            }
            if flags := [flag for flag, value in given.items() if value is not None]:
                raise GradgateError(
                    f"{flags[0]} is for a chat, but this would continue text; give --chat."
                )
            return Prompt(encode_text(_valid(prompt), self._tokenizer), is_chat=False)
        items = list(prompt) if _is_list(prompt) else []
        if items and all(isinstance(item, Mapping) for item in items):
            return Prompt(self._chat.prompt(self._turns(items), options.thinking), is_chat=True)
        if not items or not all(map(_is_token, items)):
            raise GradgateError(
                "A prompt must be a string, a list of turns or a list of token ids, not "
                f"{reprlib.repr(prompt)}."
            )
        size = self._model.source.config.vocab_size
        if outside := [token for token in items if not 0 <= token < size]:
            raise GradgateError(
                f"A prompt has token {outside[0]}, but the model's are 0 to {size - 1}."
            )
        return Prompt(list(map(int, items)), self._has_text and self.chats)

    def stream(self, prompt: Prompt, scores: bool = False) -> tuple[Iterator[str], Writer]:
        """Start on a prompt -> the text as it is sampled, and the writer, which has the rest."""
        options = self._options
        tokens = options.tokens or (REPLY_TOKENS if prompt.is_chat else TEXT_TOKENS)
        if self._has_text:
            tokenizer = self._tokenizer
            stops = self._chat.stop_ids if prompt.is_chat else tokenizer.stop_ids
        else:
            tokenizer, stops = None, frozenset(stop_ids(self._model.source.model_files))
        sampler = Sampler(options.temperature, options.top_p)
        writer = Writer(self._context, tokenizer, sampler, stops, self._rng, scores)
        if prompt.is_chat:
            chat = self._chat
            return writer.reply_to(prompt.ids, tokens, chat.stop_texts, chat.reply_tags), writer
        return writer.text_after(prompt.ids, tokens), writer

    def complete(self, prompts: Any) -> list[Completion]:
        """Sample a completion for each prompt. A lone prompt counts as a list of one."""
        prompts = _plain(prompts)
        listed = list(prompts) if _is_list(prompts) else [prompts]
        if listed and isinstance(listed[0], Mapping | Integral):
            listed = [listed]
        completions = []
        for prompt in list(map(self.encode, listed)):  # a bad one is refused before any sampling
            pieces, writer = self.stream(prompt, scores=True)
            text = "".join(pieces)
            completions.append(Completion(text, writer.ids, writer.logprobs, writer.ended))
        return completions

    def _turns(self, items: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The turns as a template reads them, after the system message if they bring none."""
        system = self._system
        _valid("".join(map(str, [system, *(item.get("content") for item in items)])))
        try:
            turns = read_messages(list(map(dict, items)), "prompt")
        except RowError as problem:
            raise GradgateError(f"Cannot make a prompt: {problem}.") from None
        if system is not None and turns[0]["role"] != "system":
            turns.insert(0, turn("system", system))
        return turns

    @cached_property
    def _system(self) -> str | None:
        given = self._options.system
        return options_of_run(self._model.origins).get("system") if given is None else given

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return tokenizer_for(self._model.source, self._options.tokenizer)

    @cached_property
    def _chat(self) -> Chat:
        return chat_for(self._model.source, self._tokenizer, self._options.chat_template)

    @cached_property
    def _context(self) -> Context:
        window = self._options.window or default_window(self._model.source)
        return context_for(self._model.engine, window)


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
