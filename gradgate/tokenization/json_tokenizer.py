"""A Hugging Face `tokenizer.json`, through the `tokenizers` library."""

import hashlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

from gradgate.formats.huggingface.tokenizer_config import (
    ModelFiles,
    added_tokens,
    embedding_rows,
    named_tokens,
    stop_ids,
)
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError

# A tokenizer.json does not say which token ends a text. Unless its model does, try the usual ones.
_END_OF_TEXT = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|rwkv_tokenizer_end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "[SEP]",
)


class JsonTokenizer:
    """A `tokenizer.json` plus its model's config files. `origin` names it in messages."""

    def __init__(self, definition: str, origin: str, model_files: ModelFiles | None = None) -> None:
        model_files = dict(model_files or {})
        self._arguments = definition, origin, model_files
        self.complete_definition = definition  # with the tokens that only its config lists
        self._tokenizer = _parsed(definition, origin)
        if not (vocabulary := self._tokenizer.get_vocab()):
            raise GradgateError(f"{origin} has an empty vocabulary.")
        if more := [t for t in added_tokens(model_files) if t["content"] not in vocabulary]:
            first_id = max(vocabulary.values()) + 1
            self.complete_definition = _with_tokens(definition, more, first_id)
            self._tokenizer = _parsed(self.complete_definition, origin)
            vocabulary = self._tokenizer.get_vocab()
        self.definition = definition
        self.vocab_size = max(vocabulary.values()) + 1  # ids may have gaps
        self._widths = np.zeros(self.vocab_size, np.int32)
        self._widths[list(vocabulary.values())] = list(map(len, vocabulary))

        ends = (named_tokens(model_files).get("eos_token"), *_END_OF_TEXT)
        self.end_of_text = next((vocabulary[end] for end in ends if end in vocabulary), None)
        self.stop_ids = frozenset(
            token for token in (self.end_of_text, *stop_ids(model_files)) if token is not None
        )
        added = self._tokenizer.get_added_tokens_decoder().items()
        self.added: Mapping[str, int] = {token.content: n for n, token in added}
        self.special: Mapping[str, int] = {token.content: n for n, token in added if token.special}
        self._special_ids = frozenset(self.special.values())
        # Markers such as Qwen's <think> are not special either, but lie outside the learnt pieces.
        plain, pieces = self.added.keys() - self.special.keys(), self._tokenizer.model
        self.ordinary = frozenset(self.added[x] for x in plain if pieces.token_to_id(x) is not None)
        self.start_of_text: list[int] = []
        self.byte_level = False
        with suppress(GradgateError):  # a closed vocabulary refuses other text
            word = min(vocabulary, key=lambda token: not token.isalpha())  # of letters, if any is
            self.start_of_text = self._added_before(word)
            probes = ("a", "é \n", "😀")
            widths = [self.widths(self.encode(probe)).sum() for probe in probes]
            self.byte_level = widths == [len(probe.encode()) for probe in probes]

        # Special tokens may lie beyond the embedding, as the image token of Gemma 3 1B does.
        spare = {*self.special.values()} - {*self.stop_ids, *self.start_of_text}
        rows = embedding_rows(model_files) or self.vocab_size
        if all(token < rows or token in spare for token in vocabulary.values()):
            self.vocab_size = min(self.vocab_size, rows)

        decisive = [definition, more, self.end_of_text, self.vocab_size]
        self.fingerprint = hashlib.sha256(json.dumps(decisive).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonTokenizer, self._arguments

    def encode(self, text: str, add_special_tokens: bool = False) -> Array:
        try:
            [encoded] = self._tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except Exception as error:
            raise GradgateError(f"The tokenizer cannot encode this text ({error}).") from None
        return self.checked(np.array(encoded.ids, np.int32))

    def checked(self, ids: Array) -> Array:
        """The ids, unless one is of a token for which the model has no row."""
        if (last := int(ids.max(initial=0))) >= self.vocab_size:
            raise GradgateError(
                f"The text has the token {self._tokenizer.id_to_token(last)}, which is beyond the "
                f"model's vocabulary of {self.vocab_size:,}."
            )
        return ids

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def widths(self, ids: Array) -> Array:
        return self._widths[ids]

    def decode(
        self, ids: Iterable[int], prompt: Sequence[int] = (), shown: Container[int] = ()
    ) -> Iterator[str]:
        special = self._special_ids
        kept = (token if token in shown or token not in special else None for token in ids)
        yield from self._pieces(kept, [n for n in prompt if n not in special])

    def token_texts(self) -> list[str]:
        # Each follows a word, since some decoders drop the space at the start of a text.
        word = self._tokenizer.token_to_id("a") or 0
        pairs = [[word], *([word, token] for token in range(self.vocab_size))]
        start, *texts = self._tokenizer.decode_batch(pairs, skip_special_tokens=False)
        return [text.removeprefix(start) for text in texts]

    def spell(self, ids: Iterable[int]) -> list[str]:
        return [*self._pieces(map(int, ids), [])]

    def _pieces(self, ids: Iterable[int | None], prompt: list[int]) -> Iterator[str]:
        """Yield the text that each token completes. None stands for one that is left out."""
        stream = DecodeStream(prompt, skip_special_tokens=False)
        for token in ids:
            if token is None:
                yield ""
                continue
            try:
                piece = stream.step(self._tokenizer, token)
            except Exception:  # with byte fallback, a stray byte spoils the characters before it
                stream = DecodeStream([token], skip_special_tokens=False)
                piece = "\ufffd" + self._tokenizer.decode([token], skip_special_tokens=False)
            yield piece or ""

    def _added_before(self, word: str) -> list[int]:
        """The special tokens that the tokenizer puts in front of a word."""
        bare, framed = (self.encode(word, add).tolist() for add in (False, True))
        starts = (n for n in range(len(framed)) if framed[n : n + len(bare)] == bare)
        return framed[: next(starts, 0)]


def _parsed(definition: str, origin: str) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise GradgateError(f"{origin} is not a valid tokenizer.json ({error}).") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _with_tokens(definition: str, tokens: Iterable[dict[str, Any]], first_id: int) -> str:
    """Add tokens to a definition. As in transformers, they take the next free ids."""
    values = json.loads(definition)
    more = [token | {"id": number} for number, token in enumerate(tokens, first_id)]
    return json.dumps(values | {"added_tokens": [*(values.get("added_tokens") or ()), *more]})
