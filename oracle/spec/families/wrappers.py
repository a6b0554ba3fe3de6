"""Models with vision or audio towers, whose config.json has the text model's under text_config."""

import re
from typing import Any, NamedTuple

from gradgate.oracle.spec.json_fields import Fields

TEXT_CONFIG, TIED = "text_config", "tie_word_embeddings"
# What starts the names of a text model's tensors: by itself, and beside towers in two layouts.
PLAIN, NESTED, OLD_NESTED = PREFIXES = "model.", "model.language_model.", "language_model.model."

_PREFIX = re.compile(
    rf"({'|'.join(map(re.escape, PREFIXES))})(?=layers\.|embed_tokens|norm\.|per_layer_)"
)


class Wrapper(NamedTuple):
    """A model with towers. `name` is its class in transformers, less "ForConditionalGeneration".

    Its published files have the `stored` prefix. peft needs the one of the `modules` that
    transformers loads for text. It `ties` the head unless its config.json says otherwise.
    """

    name: str
    families: tuple[str, ...]  # the first is the default
    stored: str = NESTED
    modules: str = NESTED
    ties: bool = True
    ignores: tuple[str, ...] = ()  # keys of text_config that only the text model by itself applies


WRAPPERS = {
    "gemma3": Wrapper("Gemma3", ("gemma3_text",), OLD_NESTED, ignores=("final_logit_softcapping",)),
    "gemma4": Wrapper("Gemma4", ("gemma4_text",)),
    "gemma4_unified": Wrapper("Gemma4Unified", ("gemma4_unified_text",)),
    "mistral3": Wrapper("Mistral3", ("mistral", "ministral3"), OLD_NESTED),
    "qwen3_5": Wrapper("Qwen3_5", ("qwen3_5_text",), modules=PLAIN, ties=False),
}


def wrapper_of(fields: Fields) -> Wrapper | None:
    return WRAPPERS.get(fields.get("model_type", str))


def unwrapped(fields: Fields, wrapper: Wrapper) -> Fields:
    """The text model's config, with its `model_type`. It is tied unless either level denies it."""
    classes = [f"{wrapper.name}For{task}" for task in ("ConditionalGeneration", "CausalLM")]
    if set(fields.get("architectures", list, [])) - set(classes):
        fields.refuse("architectures", f"gradgate computes only {classes[0]}")
    fields.need(TEXT_CONFIG, dict)
    text = fields.inner(TEXT_CONFIG)
    for key in filter(text.values.get, wrapper.ignores):
        text.refuse(key, f"{classes[0]} does not apply it")
    family = text.get("model_type", str, wrapper.families[0])
    if family not in wrapper.families:
        text.refuse("model_type", f"gradgate computes only {' and '.join(wrapper.families)} there")
    values: dict[str, Any] = {"auto_map": fields.get("auto_map", dict)} | text.values
    if stated := [tied for x in (fields, text) if (tied := x.get(TIED, bool)) is not None]:
        values[TIED] = all(stated)
    return Fields(values | {"model_type": family, "architectures": None}, text.origin)


def ties_a_missing_head(fields: Fields) -> bool:
    """Whether either level of a wrapper's config lets the embedding stand in for the head."""
    if not (wrapper := wrapper_of(fields)):
        return False
    return bool(fields.get(TIED, bool, wrapper.ties) or fields.inner(TEXT_CONFIG).get(TIED, bool))


def head_prefix(prefix: str) -> str:
    """What starts the head's name in a model whose other tensors have this prefix."""
    return "language_model." if prefix == OLD_NESTED else ""


def prefix_of(name: str) -> str | None:
    """The prefix of a tensor of the text model. Its head and the towers have none."""
    found = _PREFIX.match(name)
    return found[0] if found else None
