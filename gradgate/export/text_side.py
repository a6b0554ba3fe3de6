"""How a model reads and writes text, in the terms that other tools ask for."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradgate.data.chat import fallbacks
from gradgate.data.chat.chat import chat_for, read_templates
from gradgate.formats.huggingface.tokenizer_config import (
    LEARNT_FALLBACK,
    added_tokens,
    chat_templates,
    named_tokens,
    stop_ids,
)
from gradgate.models import Source
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.tokenization.world import WORLD


@dataclass(frozen=True)
class TextSide:
    """A model's tokenizer, `templates` by name, and `tokens` such as {"eos_token": "</s>"}."""

    tokenizer: Tokenizer
    templates: dict[str, str]
    is_assumed: bool  # the template is RWKV's usual one, which neither a file nor a run gave
    tokens: dict[str, str]
    added_tokens: list[dict[str, Any]]  # those that tokenizer_config.json lists
    end_marker: str | None  # the token that ends a reply, if it is to replace the eos_token
    stop_ids: list[int]  # that token first, or else the end of a text
    stop_texts: list[str]  # what ends a reply where no special token does

    @property
    def listed_templates(self) -> list[dict[str, str]]:
        """In the form in which transformers and gguf take several."""
        return [{"name": name, "template": text} for name, text in self.templates.items()]


def text_side(source: Source, tokenizer: Tokenizer, template: Path | None = None) -> TextSide:
    end = tokenizer.end_of_text
    start = "".join(tokenizer.spell(tokenizer.start_of_text))
    spelt = {
        "bos_token": start,
        "eos_token": "".join(tokenizer.spell([] if end is None else [end])),
    }
    tokens = {name: text for name, text in spelt.items() if text} | named_tokens(source.model_files)

    templates = read_templates(template) if template else chat_templates(source.model_files)
    usual = fallbacks.RWKV if tokenizer.definition == WORLD else None  # which all such models know
    is_assumed = not templates and LEARNT_FALLBACK not in source.model_files
    if not templates and (learnt := source.model_files.get(LEARNT_FALLBACK, usual)):
        # It was trained with the BOS that the tokenizer adds, not with one that a file only names.
        setting = f"{{% set bos_token = {json.dumps(start, ensure_ascii=False)} %}}"
        templates = {"default": setting + learnt}
    stops, stop_texts, markers = tokenizer.stop_ids, [], []
    if templates:
        try:
            chat = chat_for(source, tokenizer, template)
            stops, stop_texts, markers = chat.stop_ids, chat.stop_texts, chat.end_markers
        except GradgateError as error:
            if template:
                raise
            warnings.warn(f"{error} It is exported as it is.", stacklevel=2)

    # A base model may bring a template that it has never learnt, and then keeps its end of text.
    declared = {*tokenizer.stop_ids, *stop_ids(source.model_files)}
    learnt_markers = [marker for marker in markers if template or marker in declared]
    first = learnt_markers[0] if learnt_markers and end not in learnt_markers else end
    # A template that writes the eos_token itself must go on writing the same one.
    is_free = not any("eos_token" in text for text in templates.values())
    spellings = {number: text for text, number in tokenizer.special.items()}
    return TextSide(
        tokenizer,
        templates,
        is_assumed,
        tokens,
        added_tokens(source.model_files),
        spellings.get(first) if first is not None and first != end and is_free else None,
        sorted(stops, key=lambda token: (token != first, token != end, token)),
        stop_texts,
    )
