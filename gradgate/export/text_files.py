"""The files with which transformers chats: tokenizer, chat template and stop tokens."""

import json
from typing import Any

from gradgate.export.text_side import TextSide
from gradgate.export.world_files import world_files
from gradgate.formats.huggingface.model import PROCESSOR_FILES, TOKENIZER
from gradgate.formats.huggingface.tokenizer_config import (
    GENERATION_CONFIG,
    PROCESSOR_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER_CONFIG,
    ModelFiles,
    model_file_fields,
)
from gradgate.models import Source
from gradgate.tokenization.byte_level import byte_tokenizer
from gradgate.tokenization.tokenizer import BYTES
from gradgate.tokenization.world import WORLD

_AS_DEFINED = "PreTrainedTokenizerFast"  # the class that takes a tokenizer.json as it is


def text_files(source: Source, text: TextSide | None, has_config: bool = True) -> dict[str, str]:
    """The files' texts by name. `has_config` says whether a config.json will lie beside them."""
    own_files = source.model_files
    kept = (GENERATION_CONFIG, SPECIAL_TOKENS, *PROCESSOR_FILES)
    files = {name: own_files[name] for name in kept if name in own_files}
    if text is None:
        return files
    generation = model_file_fields(own_files, GENERATION_CONFIG).values | token_ids(text)
    generation.pop("_from_model_config", None)
    files[GENERATION_CONFIG] = as_json(generation)
    if text.templates.keys() == {"default"} and not text.is_assumed:
        files[TEMPLATE] = text.templates["default"]
    files |= _processor_config(own_files, text)
    if (definition := text.tokenizer.definition) == WORLD:
        files.pop(SPECIAL_TOKENS, None)
        return files | world_files(text)

    settings: dict[str, Any] = {"tokenizer_class": _AS_DEFINED, **text.tokens}
    own = model_file_fields(own_files, TOKENIZER_CONFIG).values
    settings |= {key: value for key, value in own.items() if value is not None}
    if not has_config:
        # Phi, OLMo and Qwen3.5 name a class that splits text differently. transformers knows
        # better only from their model_type.
        settings["tokenizer_class"] = _AS_DEFINED
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    settings.pop("chat_template", None)  # which older tools would take instead of the run's
    if text.templates.keys() - {"default"}:
        settings["chat_template"] = text.listed_templates
    if text.end_marker:
        settings["eos_token"] = text.end_marker
        if named := model_file_fields(own_files, SPECIAL_TOKENS).values:
            files[SPECIAL_TOKENS] = as_json(named | {"eos_token": text.end_marker})
    files[TOKENIZER] = as_json(byte_tokenizer()) if definition == BYTES else definition
    return files | {TOKENIZER_CONFIG: as_json(settings)}


def _processor_config(own_files: ModelFiles, text: TextSide) -> dict[str, str]:
    """The processor's config, if it has to change for the processor to take these templates.

    A template in it would come before chat_template.jinja, and a processor reads none from
    tokenizer_config.json, where several are kept.
    """
    values = model_file_fields(own_files, PROCESSOR_CONFIG).values
    if text.templates.keys() - {"default"} and own_files.keys() & set(PROCESSOR_FILES):
        return {PROCESSOR_CONFIG: as_json(values | {"chat_template": text.templates})}
    return {} if values.pop("chat_template", None) is None else {PROCESSOR_CONFIG: as_json(values)}


def token_ids(text: TextSide) -> dict[str, Any]:
    """The BOS and stop tokens, as config.json and generation_config.json name them."""
    ids = {"bos_token_id": text.tokenizer.start_of_text[:1], "eos_token_id": text.stop_ids}
    return {key: some if len(some) > 1 else some[0] for key, some in ids.items() if some}


def as_json(values: dict[str, Any]) -> str:
    return f"{json.dumps(values, indent=2)}\n"
