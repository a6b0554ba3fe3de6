"""The World tokenizer as a tokenizer.json, which transformers loads without any remote code.

`tokenizers` has no model that takes the longest token in linear time. So a regular expression in
the shape of the vocabulary's trie cuts the text into tokens, which are then only looked up.
"""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

from gradgate.export.text_side import TextSide
from gradgate.formats.huggingface.model import TOKENIZER, WORLD_VOCABULARY
from gradgate.formats.huggingface.tokenizer_config import TEMPLATE, TOKENIZER_CONFIG
from gradgate.tokenization.byte_level import BYTE_LEVEL, LETTERS, added_token
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.tokenization.world import world_file, world_vocabulary


def world_files(text: TextSide) -> dict[str, str]:
    """The tokenizer's files by name. gradgate and llama.cpp's converter read the vocabulary's.

    A published tokenizer_config.json is not carried over: it names its own code, and an eos_token
    for which transformers would make up an id.
    """
    tokenizer = text.tokenizer
    (end,) = tokenizer.spell([0])
    roles = {role: token for role, token in text.tokens.items() if token in tokenizer.special}
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), end),
        **roles,
        **({"eos_token": text.end_marker} if text.end_marker else {}),
        "add_bos_token": bool(tokenizer.start_of_text),
        "clean_up_tokenization_spaces": False,
        "added_tokens_decoder": {token.pop("id"): token for token in _added(tokenizer)},
    }
    templates = {name: _spelt_out(template, text) for name, template in text.templates.items()}
    files = {}
    if templates.keys() - {"default"}:
        settings["chat_template"] = replace(text, templates=templates).listed_templates
    elif templates and not text.is_assumed:
        files[TEMPLATE] = templates["default"]
    return files | {
        TOKENIZER: json.dumps(_definition(tokenizer), ensure_ascii=False),
        TOKENIZER_CONFIG: f"{json.dumps(settings, indent=2)}\n",
        WORLD_VOCABULARY: world_file(),
    }


def _spelt_out(template: str, text: TextSide) -> str:
    """The template, with the value of each variable such as eos_token that is no special token."""
    settings = (
        f"{{% set {role} = {json.dumps(token, ensure_ascii=False)} %}}"
        for role, token in text.tokens.items()
        if role in template and token not in text.tokenizer.special
    )
    return "".join(settings) + template


def _definition(tokenizer: Tokenizer) -> dict[str, Any]:
    (end,), (vocabulary, pattern) = tokenizer.spell([0]), _vocabulary_and_pattern()
    cut = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    level = BYTE_LEVEL | {"use_regex": False}
    start = [{"SpecialToken": {"id": end, "type_id": 0}}] * len(tokenizer.start_of_text)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "added_tokens": _added(tokenizer),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [level, cut]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [*start, first],
            "pair": [*start, first, *start, second],
            "special_tokens": {end: {"id": end, "ids": [0], "tokens": [end]}},
        },
        "decoder": level,
        "model": {
            "type": "WordLevel",
            "vocab": {**tokenizer.added, **vocabulary},
            "unk_token": end,
        },
    }


def _added(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    return [added_token(n, text, text in tokenizer.special) for text, n in tokenizer.added.items()]


@cache
def _vocabulary_and_pattern() -> tuple[dict[str, int], str]:
    """Each token's id by its spelling in LETTERS, and the pattern of the longest token."""
    spelt = {t.decode("latin-1").translate(LETTERS): n for n, t in world_vocabulary().items()}
    return spelt, _longest_of(sorted(spelt))


def _longest_of(words: list[str]) -> str:
    """A pattern for the longest of these sorted words. An empty one is its last alternative."""
    if len(words) == 1:
        return re.escape(words[0])
    branches = [
        re.escape(letter) + _longest_of([word[1:] for word in group])
        for letter, group in groupby(filter(None, words), lambda word: word[0])
    ]
    if not words[0]:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else branches[0]
