"""What the files beside a tokenizer.json say: special tokens, stop tokens and chat templates."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradgate.formats.huggingface.hub import CONFIG
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.json_fields import Fields

ModelFiles = Mapping[str, str]  # a model's tokenizer and config files, from name to text

GENERATION_CONFIG = "generation_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
JSON_TEMPLATE = "chat_template.json"
PROCESSOR_CONFIG = "processor_config.json"
TEMPLATE = "chat_template.jinja"
# The plain template, once a run has learnt it. It has its own name, since a model with a template
# of its own reads some rows differently.
LEARNT_FALLBACK = "fallback_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"  # a directory with a NAME.jinja for each
# The prefix of those files' keys. A slash would make a group in a checkpoint.
_NAMED = f"{MORE_TEMPLATES}:"
_PLAIN_NAME = re.compile(r"[^/\\:\0]+")  # one that can be a file's


def model_file_fields(model_files: ModelFiles, file: str) -> Fields:
    """Parse one of the model's JSON files. A missing one gives an empty object."""
    return Fields.parse(model_files.get(file, "{}"), f"The model's {file}")


def named_tokens(model_files: ModelFiles) -> dict[str, str]:
    """The special tokens by their roles, such as {"eos_token": "</s>"}."""
    named = {}
    for file in (SPECIAL_TOKENS, TOKENIZER_CONFIG):
        for name, token in model_file_fields(model_files, file).values.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                named[name] = text
    return named


def added_tokens(model_files: ModelFiles) -> list[dict[str, Any]]:
    """The tokens that tokenizer_config.json adds, by rising id, in a tokenizer.json's form."""
    listed = model_file_fields(model_files, TOKENIZER_CONFIG).values.get("added_tokens_decoder")
    tokens = listed.items() if isinstance(listed, dict) else ()
    flags = ("special", "single_word", "lstrip", "rstrip")
    return [
        {"content": token["content"]}
        | {flag: bool(token.get(flag)) for flag in flags}
        | {"normalized": bool(token.get("normalized", not token.get("special")))}
        for _, token in sorted(tokens, key=lambda entry: (len(entry[0]), entry[0]))
        if isinstance(token, dict) and isinstance(token.get("content"), str) and token["content"]
    ]


def stop_ids(model_files: ModelFiles) -> list[int]:
    """The ids that config.json and generation_config.json list as `eos_token_id`."""
    found: list[Any] = []
    for values in (
        *_configs(model_files),
        model_file_fields(model_files, GENERATION_CONFIG).values,
    ):
        ids = values.get("eos_token_id")
        found += ids if isinstance(ids, list) else [ids]
    return [token for token in found if type(token) is int]


def embedding_rows(model_files: ModelFiles) -> int | None:
    """The `vocab_size` of config.json, if it has one."""
    sizes = (values.get("vocab_size") for values in reversed(_configs(model_files)))
    return next((size for size in sizes if type(size) is int), None)


def with_vocab_size(model_files: ModelFiles, size: int) -> ModelFiles:
    """The model's files with this `vocab_size` in any config.json."""
    if CONFIG not in model_files:
        return model_files
    configs = _configs(model_files)
    for values in configs:
        if "vocab_size" in values or values is configs[-1]:
            values["vocab_size"] = size
    return {**model_files, CONFIG: json.dumps(configs[0], indent=2)}


def _configs(model_files: ModelFiles) -> list[dict[str, Any]]:
    """The values of config.json, and those of its text model if it has other parts too."""
    values = model_file_fields(model_files, CONFIG).values
    return [values, text] if isinstance(text := values.get("text_config"), dict) else [values]


def with_stop_ids(model_files: ModelFiles, ids: Sequence[int]) -> dict[str, str]:
    generation = model_file_fields(model_files, GENERATION_CONFIG).values | {"eos_token_id": ids}
    return {**model_files, GENERATION_CONFIG: json.dumps(generation, indent=2)}


def chat_templates(model_files: ModelFiles) -> dict[str, str]:
    """The model's templates by name, which is "default" where there is only one.

    As in transformers, those in files of their own take the place of those in JSON.
    """
    files = {"default": model_files.get(TEMPLATE, "")} | {
        name.removeprefix(_NAMED).removesuffix(".jinja"): text
        for name, text in model_files.items()
        if name.startswith(_NAMED)
    }
    files = {name: text for name, text in files.items() if text.strip()}
    if "default" in files:
        return files
    for file in (TOKENIZER_CONFIG, JSON_TEMPLATE, PROCESSOR_CONFIG):
        if templates := templates_in(model_file_fields(model_files, file)):
            return templates | files
    return files


def with_templates(model_files: ModelFiles, templates: Mapping[str, str]) -> dict[str, str]:
    """The model's files with these templates, which have a default, in place of its own."""
    kept = {name: text for name, text in model_files.items() if not name.startswith(_NAMED)}
    return kept | {
        TEMPLATE if name == "default" else f"{_NAMED}{name}.jinja": text
        for name, text in templates.items()
        if _PLAIN_NAME.fullmatch(name)
    }


def model_file_key(path: str) -> str:
    """The key under which a file of a model's folder is kept, which has no slash."""
    return path.replace(f"{MORE_TEMPLATES}/", _NAMED)


def templates_in(fields: Fields) -> dict[str, str]:
    """The templates under a JSON file's "chat_template", by name."""
    found = fields.values.get("chat_template") or {}
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if not isinstance(found, dict) or not all(isinstance(text, str) for text in found.values()):
        raise GradgateError(
            f'{fields.origin} has a "chat_template" that is neither text nor a list of named '
            "templates."
        )
    return found
