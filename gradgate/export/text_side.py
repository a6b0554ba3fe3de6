"""How a model reads and writes text, in the terms that other tools ask for."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradgate.data import fallbacks
from gradgate.data.chat import chat_for, read_templates
from gradgate.formats.tokenizer_config import (
    LEARNT_FALLBACK,
    added_tokens,
    chat_templates,
    named_tokens,
)
from gradgate.sources import Source
from gradgate.tokenizer import Tokenizer, tokenizer_for
from gradgate.world import WORLD
from oracle.spec.errors import GradgateError


@dataclass(frozen=True)
class TextSide:
    """`templates` are by name. `tokens` are such as {"eos_token": "</s>"}."""

    tokenizer: Tokenizer
    templates: dict[str, str]
    tokens: dict[str, str]
    added_tokens: list[dict[str, Any]]  # those that tokenizer_config.json lists
    stop_ids: list[int]  # the end of a text first
    stop_texts: list[str]  # what ends a reply where no special token does

    @property
    def listed_templates(self) -> list[dict[str, str]]:
        """In the form in which transformers and gguf take several."""
        return [{"name": name, "template": text} for name, text in self.templates.items()]


def text_side(source: Source, tokenizer_choice: str | None, template: Path | None) -> TextSide:
    tokenizer = tokenizer_for(source, tokenizer_choice)
    end = tokenizer.end_of_text
    start = "".join(tokenizer.spell(tokenizer.start_of_text))
    spelt = {
        "bos_token": start,
        "eos_token": "".join(tokenizer.spell([] if end is None else [end])),
    }
    tokens = {name: text for name, text in spelt.items() if text} | named_tokens(source.companions)

    templates = read_templates(template) if template else chat_templates(source.companions)
    usual = fallbacks.RWKV if tokenizer.definition == WORLD else None  # which all such models know
    if not templates and (learnt := source.companions.get(LEARNT_FALLBACK, usual)):
        # It was trained with the BOS that the tokenizer adds, not with one that a file only names.
        setting = f"{{% set bos_token = {json.dumps(start, ensure_ascii=False)} %}}"
        templates = {"default": setting + learnt}
    stops, stop_texts = tokenizer.stop_ids, []
    if templates:
        try:
            chat = chat_for(source, tokenizer, template)
            stops, stop_texts = chat.stop_ids, chat.stop_texts
        except GradgateError as error:
            if template:
                raise
            warnings.warn(f"{error} It is exported as it is.", stacklevel=2)
    stop_ids = sorted(stops, key=lambda token: (token != end, token))
    return TextSide(
        tokenizer, templates, tokens, added_tokens(source.companions), stop_ids, stop_texts
    )
