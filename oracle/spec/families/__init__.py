"""The families of models, one module each. A new module here is found by itself.

A family is a frozen dataclass of a published model's sizes, which turns them into layer specs.
Nothing outside this folder asks which family a model has.
"""

from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.families.wrappers import WRAPPERS, unwrapped, wrapper_of
from gradgate.oracle.spec.json_fields import Fields

FAMILIES: dict[str, type[ModelConfig]] = {
    kind.family: kind
    for module in iter_modules(__path__)
    for kind in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(kind, type) and issubclass(kind, ModelConfig) and "family" in vars(kind)
}
# The families that transformers has, which are read from a config.json.
TRANSFORMERS = {name: x for name, x in FAMILIES.items() if issubclass(x, TransformerConfig)}


def read_config(fields: Fields) -> TransformerConfig:
    """Read a config.json. The model's tensors decide its quantisation, and at last its prefix."""
    text = text_fields(fields)
    family = text.need("model_type", str)
    if family not in TRANSFORMERS:
        text.refuse("model_type", _reason_against(family.lower()))
    with text.blamed():
        config = TRANSFORMERS[family].read(text)
    return replace(config, prefix=wrapper.stored) if (wrapper := wrapper_of(fields)) else config


def text_fields(fields: Fields) -> Fields:
    """The text model's part of a config.json, which without towers is all of it.

    Beside towers, transformers omits the keys that have their defaults, so the length is added.
    """
    if not (wrapper := wrapper_of(fields)):
        return fields
    text, length = unwrapped(fields, wrapper), "max_position_embeddings"
    return text.with_defaults({length: TRANSFORMERS[text.values["model_type"]].defaults[length]})


def stored_config(config: ModelConfig) -> tuple[str, dict[str, Any]]:
    """A checkpoint's `architecture` and `config`. Those of a transformer name its family."""
    stored = {k: v._asdict() if hasattr(v, "_asdict") else v for k, v in config.as_dict().items()}
    return "transformer" if config.family in TRANSFORMERS else config.family, stored


def restored_config(architecture: str, stored: dict[str, Any]) -> ModelConfig | None:
    """The inverse of `stored_config`, or None for a family that this version does not have."""
    if architecture == "transformer":
        kind: type[ModelConfig] | None = TRANSFORMERS.get(stored["family"])
    else:
        kind = None if architecture in TRANSFORMERS else FAMILIES.get(architecture)
    return kind.from_dict(stored) if kind else None


def _reason_against(model_type: str) -> str:
    if model_type.startswith("rwkv"):
        return "of the RWKV models gradgate reads only RWKV-7 and RWKV-X, as rwkv7 or as a .pth"
    if "moe" in model_type or "mixtral" in model_type:
        return "gradgate does not compute experts"
    return f"gradgate computes only {', '.join(sorted(TRANSFORMERS | WRAPPERS))}"
