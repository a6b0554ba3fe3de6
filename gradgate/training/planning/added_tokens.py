"""`--add-tokens`: new tokens in the tokenizer, and their rows of the embedding and the head."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from gradgate.data.chat.chat import read_templates
from gradgate.data.chat.escaping import REPLY_TAGS
from gradgate.formats.huggingface.tokenizer_config import (
    TOKENIZER_CONFIG,
    chat_templates,
    model_file_fields,
    named_tokens,
)
from gradgate.formats.weights import LazyWeights
from gradgate.models import Source
from gradgate.models.source import with_embeddings_for
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.byte_level import added_token, byte_tokenizer
from gradgate.tokenization.json_tokenizer import JsonTokenizer
from gradgate.tokenization.tokenizer import BYTES, Tokenizer
from gradgate.tokenization.world import FIRST_SPARE, WorldTokenizer
from gradgate.training.planning.token_rows import with_token_rows

_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")  # such as <|im_end|> or [/INST]


def with_added_tokens(
    source: Source, tokenizer: Tokenizer, texts: Sequence[str], template: Path | None
) -> tuple[Source, Tokenizer]:
    """The model and its tokenizer with a token for each text, whose rows the run trains.

    New tokens take the embedding's spare rows first. A text that is a token already keeps its id.
    """
    config, lora = source.config, source.config.lora
    trained = [config.trains(name) for name in (config.embedding, config.head)]
    if not (all(trained) or (lora and not any(trained))):
        raise GradgateError(
            "--add-tokens trains rows of the embedding and the head, but this run leaves one of "
            "them frozen; train every weight, or a new adapter."
        )
    if tokenizer.definition == BYTES:
        tokenizer = JsonTokenizer(json.dumps(byte_tokenizer()), "The byte tokenizer")
    pieces = {text: tokenizer.encode(text).tolist() for text in texts}
    vocabulary, first = _vocabulary(tokenizer, pieces)
    known = {text: vocabulary[text] for text in pieces if text in vocabulary}
    new = {text: n for n, text in enumerate((x for x in pieces if x not in known), first)}

    size = max([config.vocab_size, *(n + 1 for n in new.values())])
    source = with_embeddings_for(source, replace(config, vocab_size=size))
    if source.digest:  # or it has no weights yet
        source = _with_initial_rows(source, {n: pieces[text] for text, n in new.items()})
    controls = _controls(source, tokenizer, template)
    kept = {x for x in tokenizer.added if x in controls or x not in tokenizer.special}
    entries = [added_token(n, x, x in controls) for x, n in (known | new).items() if x not in kept]
    source, tokenizer = _with_entries(source, tokenizer, entries)
    for text, number in (known | new).items():
        _check_token(text, number, tokenizer)
    rows = {*known.values(), *new.values(), *range(config.vocab_size, size)}
    return with_token_rows(source, rows), tokenizer


def _vocabulary(
    tokenizer: Tokenizer, pieces: Mapping[str, Sequence[int]]
) -> tuple[Mapping[str, int], int]:
    """The ids of at least those texts that are tokens already, and the first id that is free."""
    if isinstance(tokenizer, JsonTokenizer):
        return (vocabulary := tokenizer.vocabulary()), max(vocabulary.values()) + 1
    whole = {text: ids[0] for text, ids in pieces.items() if len(ids) == 1}
    return whole, max(FIRST_SPARE, max(tokenizer.added.values()) + 1)


def _check_token(text: str, number: int, tokenizer: Tokenizer) -> None:
    """Refuse a token that is not read and written as its text, or that can break a special one."""
    if tokenizer.encode(text).tolist()[-1:] != [number]:
        raise GradgateError(f"This tokenizer has no free id for {text!r} of --add-tokens.")
    if "".join(tokenizer.spell([number])).strip() != text.strip():
        raise GradgateError(
            f"This tokenizer would not write {text!r} of --add-tokens back as it is, since it "
            "takes a letter of it for a byte or a space; leave it out, or spell it in ASCII."
        )
    tails = tuple(text[at:] for at in range(1, len(text)))
    for other in tokenizer.special.keys() - {text}:
        if other in text or other.startswith(tails):
            raise GradgateError(
                f"{text!r} of --add-tokens could swallow the start of the special token {other}; "
                "leave it out."
            )


def _controls(source: Source, tokenizer: Tokenizer, template: Path | None) -> set[str]:
    """The texts that stay special, so that no turn can spell them: markers, and ends of text."""
    templates = read_templates(template) if template else chat_templates(source.model_files)
    written, roles = "".join(templates.values()), {*tokenizer.stop_ids, *tokenizer.start_of_text}
    own = {text for text, n in tokenizer.special.items() if n in roles or text in written}
    named = named_tokens(source.model_files).values()
    return {*own, *named, *_MARKER.findall(written)} - REPLY_TAGS


def _with_initial_rows(source: Source, pieces: Mapping[int, Sequence[int]]) -> Source:
    """Start each new token's rows at the mean of those of the pieces that spelt it before."""

    def started(name: str) -> Array:
        matrix = np.array(source.weights[name])
        for token, ids in pieces.items():
            matrix[token] = matrix[ids].astype(np.float64).mean(axis=0) if ids else 0
        return matrix

    ends = {name: partial(started, name) for name in (source.config.embedding, source.config.head)}
    return replace(source, weights=LazyWeights.joined(source.weights, LazyWeights(ends)))


def _with_entries(
    source: Source, tokenizer: Tokenizer, entries: Sequence[dict[str, object]]
) -> tuple[Source, Tokenizer]:
    """List the tokens in tokenizer_config.json and in any tokenizer.json, over earlier entries."""
    settings = model_file_fields(source.model_files, TOKENIZER_CONFIG)
    listed = settings.inner("added_tokens_decoder").values | {
        str(entry["id"]): {key: x for key, x in entry.items() if key != "id"} for entry in entries
    }
    text = json.dumps(settings.values | {"added_tokens_decoder": listed}, indent=2)
    files = {**source.model_files, TOKENIZER_CONFIG: text}
    if isinstance(tokenizer, JsonTokenizer):
        values = json.loads(tokenizer.complete_definition)
        by_id = {entry["id"]: entry for entry in (*(values.get("added_tokens") or ()), *entries)}
        definition = json.dumps(values | {"added_tokens": [*by_id.values()]})
        tokenizer = JsonTokenizer(definition, "The tokenizer with --add-tokens", files)
    else:
        tokenizer = WorldTokenizer(files)
    return replace(source, tokenizer=tokenizer.definition, model_files=files), tokenizer
