"""An adapter's names, whose prefix depends on the class that transformers loaded its base as."""

from collections.abc import Iterable
from dataclasses import replace

from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.families.wrappers import prefix_of
from gradgate.oracle.spec.parameters import trainable_table

PEFT = "base_model.model."  # which starts all of an adapter's names


def with_prefix_of(config: ModelConfig, names: Iterable[str]) -> ModelConfig:
    """The config with the prefix that an adapter's `names` have."""
    prefix = next(filter(None, (prefix_of(name.removeprefix(PEFT)) for name in names)), None)
    return config.with_prefix(prefix) if prefix else config


def tuned_like(model: ModelConfig, other: ModelConfig) -> ModelConfig:
    """The model with the adapter, the vocabulary and the tying that it has under other names."""
    own = model if other.is_tied else model.untied()
    return replace(own, lora=other.lora, vocab_size=other.vocab_size)


def names_in(ours: ModelConfig, theirs: ModelConfig) -> dict[str, str]:
    """What the second config calls each trained tensor of the first."""
    return dict(zip(trainable_table(ours), trainable_table(theirs), strict=True))


def is_carried(config: ModelConfig, name: str) -> bool:
    """Whether an adapter's tensor is for a module that takes no part in the model."""
    return config.is_carried(name.removeprefix(PEFT).partition(".lora_")[0] + ".weight")
