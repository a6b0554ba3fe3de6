"""Encoding a text in which some spellings of control tokens are only text."""

import json
import re
import secrets
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gradgate.data.chat.replies import Span, any_of
from gradgate.oracle.spec.arrays import Array
from gradgate.tokenization.json_tokenizer import JsonTokenizer
from gradgate.tokenization.tokenizer import NUL_AS_TEXT, ByteTokenizer, Tokenizer


def encode_around(text: str, literals: Sequence[Span], tokenizer: Tokenizer) -> Array:
    """The text's ids, as if the tokenizer had no token for what the `literals` spell there."""
    if not literals:
        return tokenizer.encode(text)
    if isinstance(tokenizer, JsonTokenizer):
        spelt = {text[start:end] for start, end in literals}
        renamed = _renamed_tokenizer(tokenizer, frozenset({*tokenizer.special, *spelt}))
        return tokenizer.checked(renamed.encode(text, literals))
    if isinstance(tokenizer, ByteTokenizer):
        ids = tokenizer.encode(text)
        nuls = np.flatnonzero(np.frombuffer(text.encode("utf-32-le"), "<u4") == 0)
        ids[np.flatnonzero(ids == 0)[np.isin(nuls, [start for start, _ in literals])]] = NUL_AS_TEXT
        return ids
    return _encode_world(text, literals, tokenizer)


def _encode_world(text: str, literals: Sequence[Span], tokenizer: Tokenizer) -> Array:
    """Encode in parts, for World. It takes the longest token, so a cut between two is safe."""
    parts, at = [], 0
    for _, end in literals:
        ids = tokenizer.encode(text[at : end - 1])  # too little to spell the token
        parts.append(ids[:-1])  # the last may reach further
        at = end - 1 - int(tokenizer.widths(ids[-1:])[0])
    return np.concatenate([*parts, tokenizer.encode(text[at:])])


class _RenamedTokenizer:
    """The same tokenizer with secret names for some tokens, so their usual names are text.

    Encoding the pieces between tokens one by one would not do, since SentencePiece's tokenizers
    treat the start of a text differently, and some tokens swallow the spaces beside them.
    """

    def __init__(self, tokenizer: JsonTokenizer, tokens: frozenset[str]) -> None:
        secret = secrets.token_hex(8)
        self._names = {token: f"<{secret}-{number}>" for number, token in enumerate(tokens)}
        self._token = re.compile(any_of(tokens))
        values = json.loads(tokenizer.complete_definition) | {"post_processor": None}
        for token in values["added_tokens"]:
            if token["content"] in tokens:
                token |= {"content": self._names[token["content"]], "single_word": False}
        self._rename_in(values["model"])
        self._tokenizer = JsonTokenizer(json.dumps(values), "The tokenizer")

    def encode(self, text: str, literals: Sequence[Span]) -> Array:
        kept = {*literals}
        renamed = self._token.sub(lambda m: m[0] if m.span() in kept else self._names[m[0]], text)
        return self._tokenizer.encode(renamed)

    def _rename_in(self, model: dict[str, Any]) -> None:
        """Rename the tokens in the model's vocabulary too, and drop the merges that make them."""
        names, vocabulary = self._names, model["vocab"]
        if isinstance(vocabulary, dict):
            model["vocab"] = {names.get(token, token): n for token, n in vocabulary.items()}
        else:
            model["vocab"] = [[names.get(token, token), score] for token, score in vocabulary]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
            model["merges"] = [p for p in pairs if names.keys().isdisjoint([*p, "".join(p)])]


_renamed_tokenizer = lru_cache(4)(_RenamedTokenizer)
