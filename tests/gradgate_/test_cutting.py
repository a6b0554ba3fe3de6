"""A text that is tokenised in parts gives the tokens of the whole."""

import json
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from gradgate import GradgateError
from gradgate.data.tokens import cutting
from gradgate.tokenization.json_tokenizer import JsonTokenizer
from gradgate.tokenization.tokenizer import read_tokenizer
from tests.gradgate_.chats import tokenizer
from tests.gradgate_.models import byte_tokenizer

_PIECES = ["the", " ", "cat ", "\n", "\n\n ", "a", "ab", "1", "-", "好", "e\u0301", "<|im_end|>"]
_rng = random.Random(0)
TEXT = "".join(_rng.choice(_PIECES) * _rng.choice([1] * 20 + [2, 3, 7, 301]) for _ in range(500))


def merges_for(symbols, count=60):
    """BPE's training without any splitting into words, so that tokens span spaces and lines."""
    merges = []
    for _ in range(count):
        [((a, b), _)] = Counter(pairwise(symbols)).most_common(1)
        merges.append((a, b))
        symbols = f"\0{chr(0).join(symbols)}\0".replace(f"\0{a}\0{b}\0", f"\0{a}{b}\0")
        symbols = symbols.strip("\0").split("\0")
    return list({a + b: (a, b) for a, b in reversed(merges)}.values())[::-1]


def byte_level(pattern=None):
    letters = {byte: letter for letter, byte in byte_tokenizer()["model"]["vocab"].items()}
    merges = merges_for([letters[byte] for byte in TEXT.encode()])
    if pattern is None:
        return tokenizer(merges=merges, normalizer={"type": "NFC"})
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    steps = [split | {"invert": False}, byte_tokenizer()["pre_tokenizer"] | {"use_regex": False}]
    return tokenizer(merges=merges, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})


def sentencepiece():
    """As Llama 2's: every text gets a space in front, and none is split into words."""
    merges = merges_for(symbols := list(TEXT.replace(" ", "▁")))
    tokens = [*sorted(set(symbols)), *(a + b for a, b in merges)]
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges}
    definition = {"normalizer": {"type": "Sequence", "normalizers": steps}, "model": model}
    return JsonTokenizer(json.dumps({"version": "1.0", **definition}), "The tokenizer")


TOKENIZERS = {
    "byte-level": byte_level,
    "digits in threes": lambda: byte_level(r"\p{N}{1,3}| ?\p{L}+|\s*\n+|\s+(?!\S)|\s+|[^\s\w]+"),
    "sentencepiece": sentencepiece,
    "world": lambda: read_tokenizer("world"),
}


@pytest.mark.parametrize("make", TOKENIZERS.values(), ids=TOKENIZERS)
def test_the_parts_give_the_tokens_of_the_whole(monkeypatch, make):
    monkeypatch.setattr(cutting, "PART", 300)
    monkeypatch.setattr(cutting, "SEARCHED", 40)
    vocabulary, pieces = make(), [TEXT[at : at + 301] for at in range(0, len(TEXT), 301)]
    whole = vocabulary.encode(TEXT).tolist()
    assert np.concatenate([*map(vocabulary.encode, pieces)]).tolist() != whole

    parts = list(cutting.parts_of(pieces, vocabulary, "a.txt"))
    assert len(parts) > len(pieces) / 3
    assert [n for part in parts for n in cutting.encode_after(*part, vocabulary)] == whole


def test_a_text_that_cannot_be_cut_is_refused_before_it_fills_memory(monkeypatch):
    monkeypatch.setattr(cutting, "LONGEST_UNCUT", 2 * cutting.PART)
    endless = iter(lambda: "a" * 9999, None)
    with pytest.raises(GradgateError, match=r"a\.txt has 524,288 characters on end"):
        next(cutting.parts_of(endless, tokenizer(merges=[("a", "a")]), "a.txt"))
