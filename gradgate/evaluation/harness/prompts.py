"""Tokenising a task's texts and writing its chats, by the rules of the harness's `hf` model."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from gradgate.data.chat.chat import THINKING, Chat, chat_for
from gradgate.data.rows.kinds import with_system
from gradgate.data.rows.messages import Conversation
from gradgate.formats.huggingface.tokenizer_config import named_tokens
from gradgate.formats.row import RowError
from gradgate.inference import LazyModel
from gradgate.options.inference import EvalOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import tokenizer_for


class Prompts:
    """A model's tokenizer and chat template."""

    def __init__(self, model: LazyModel, options: EvalOptions) -> None:
        self._model, self._options = model, options
        self.tokenizer = tokenizer_for(model.source, options.tokenizer)

    @cached_property
    def chat(self) -> Chat:
        return chat_for(self._model.source, self.tokenizer, self._options.chat_template)

    @cached_property
    def prefix(self) -> int:
        """What stands before a text that has no context: the BOS token, or else the EOS token."""
        own, bos = self.tokenizer, named_tokens(self._model.source.model_files).get("bos_token", "")
        for token in (own.added.get(bos), *own.start_of_text, own.end_of_text):
            if token is not None:
                return token
        raise GradgateError("The tokenizer has no BOS or EOS token to put before a text.")

    def encode(self, text: str, with_start: bool | None = None) -> list[int]:
        """By default, the tokenizer's BOS is added unless the text has it, as a chat does."""
        ids, start = self.tokenizer.encode(text).tolist(), self.tokenizer.start_of_text
        if with_start is None:
            with_start = ids[: len(start)] != start
        return start + ids if with_start else ids

    def write(self, turns: Sequence[Mapping[str, str]], asks_for_reply: bool) -> str:
        """The chat with a reply's header, or else with its last turn left open."""
        thinking = self._options.thinking
        variables = {} if thinking is None else {THINKING: thinking}
        chat = Conversation(list(map(dict, turns)), variables=variables)
        try:
            text = self.chat.write_prompt(with_system(chat, self._run_system), asks_for_reply)
        except RowError as problem:
            raise GradgateError(f"Cannot make a task's prompt: {problem}.") from None
        if asks_for_reply:
            return text
        last = turns[-1]["content"]
        if (start := text.rfind(last.strip())) < 0:
            raise GradgateError("The chat template leaves out the start of the task's reply.")
        kept = last.lstrip() if text.startswith(last.lstrip(), start) else last.strip()
        return text[:start] + kept

    @cached_property
    def _run_system(self) -> str | None:
        return self._model.run_option("system") if self._options.system is None else None
