"""Which of a model's weights a run trains: a new adapter, the one it has, or all of them."""

from dataclasses import replace
from typing import Any

from gradgate.formats.huggingface.peft_config import short_name
from gradgate.options.base import flag_of
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError, check_choice
from gradgate.oracle.spec.lora import SAVED_MODULES, Lora
from gradgate.training.config import TrainConfig

_OPTIONS = {  # by the fields of Lora
    "rank": "lora_rank",
    "alpha": "lora_alpha",
    "targets": "lora_targets",
    "rank_stabilized": "rank_stabilized",
    "dropout": "lora_dropout",
}


def lora_flags(options: TrainConfig) -> list[str]:
    """The given flags that ask for an adapter. A rank of 0 asks for full fine-tuning."""
    return [flag_of(_OPTIONS[name]) for name in _given(options)]


def with_lora(config: ModelConfig, options: TrainConfig) -> ModelConfig:
    """Add the adapter that is asked for. A quantised model gets one unless a part is trained."""
    part = config.train_only
    if options.lora_rank == 0:
        held = {
            "a quantised model": config.quantize,
            "an adapter": config.lora,
            f"training only the {part}": part,
        }
        if against := lora_flags(options) + [what for what, present in held.items() if present]:
            raise GradgateError(
                f"--lora-rank 0 trains every weight, which does not go with {against[0]}."
            )
    if "targets" in (given := _given(options)):
        given["targets"] = _parse_targets(given["targets"], config)
    saved = SAVED_MODULES if options.train_embeddings else ()
    if lora := config.lora:
        if saved and lora.saved_modules != saved:
            raise GradgateError(
                "The adapter that is being continued lacks what --train-embeddings trains; export "
                "it merged, and tune that with a new one."
            )
        if options.lora_dropout is not None:  # which changes no tensor's meaning
            lora = replace(lora, dropout=options.lora_dropout)
        _check_agree(given, lora, config)
        return replace(config, lora=lora)
    if given or (config.quantize and not part):
        given.setdefault("targets", config.targets)
        return replace(config, lora=Lora(**given, saved_modules=saved))
    return config


def _given(options: TrainConfig) -> dict[str, Any]:
    values = {name: getattr(options, option) for name, option in _OPTIONS.items()}
    return {name: value for name, value in values.items() if value not in (None, 0)}


def _check_agree(given: dict[str, Any], lora: Lora, config: ModelConfig) -> None:
    own = vars(lora) | {"targets": _parse_targets(",".join(lora.targets), config)}
    for name, value in given.items():
        if value != own[name]:
            shown = ",".join(own[name]) if name == "targets" else own[name]
            raise GradgateError(
                f"{flag_of(_OPTIONS[name])} differs from the adapter that is being continued, "
                f"which has {name.replace('_', '-')} {shown}; leave the flag out."
            )


def _parse_targets(text: str, config: ModelConfig) -> tuple[str, ...]:
    """Parse --lora-targets into the model's order, so that the order typed changes no weight."""
    if text.strip().lower() == "all-linear":  # PEFT's word, which leaves out the head
        return config.targets
    paths = config.projections.items()
    short = {spelling: name for name, path in paths for spelling in (path, short_name(path))}
    typed = (name.strip() for name in text.split(","))
    names = [short.get(name, name.removesuffix("_proj")) for name in typed]
    for name in names:
        check_choice("Each of --lora-targets", name, config.targets)
    return tuple(name for name in config.targets if name in names)
