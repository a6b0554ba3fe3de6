"""Which of a model's weights a run trains: a new adapter, the one it has, or all of them."""

from dataclasses import dataclass, replace
from typing import Any

from gradgate.oracle.spec.config import ModelConfig, RwkvConfig
from gradgate.oracle.spec.errors import GradgateError, check_choice
from gradgate.oracle.spec.lora import Lora

_FLAGS = {
    "rank": "--lora-rank",
    "alpha": "--lora-alpha",
    "targets": "--lora-targets",
    "rank_stabilized": "--rank-stabilized",
}


@dataclass(frozen=True)
class LoraFlags:
    """As typed, and None where not given. A rank of 0 asks for full fine-tuning."""

    rank: int | None = None
    alpha: float | None = None
    targets: str | None = None
    rank_stabilized: bool | None = None

    @property
    def named(self) -> list[str]:
        """The flags that ask for an adapter."""
        return [_FLAGS[name] for name in self._typed()]

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        """A quantised model gets an adapter even if no flag asks for one, unless it has a state."""
        part = config.train_only if isinstance(config, RwkvConfig) else None
        if self.rank == 0:
            held = {
                "a quantised model": config.quantize,
                "an adapter": config.lora,
                f"training only the {part}": part,
            }
            if against := self.named + [what for what, present in held.items() if present]:
                raise GradgateError(
                    f"--lora-rank 0 trains every weight, which does not go with {against[0]}."
                )
        if config.lora:
            self._check_agree(config.lora, config)
        elif self.named or (config.quantize and not part):
            given: dict[str, Any] = {"targets": tuple(config.projections)} | self._given(config)
            return replace(config, lora=Lora(**given))
        return config

    def _typed(self) -> dict[str, Any]:
        values = vars(self) | {"rank": self.rank or None}
        return {name: value for name, value in values.items() if value is not None}

    def _given(self, config: ModelConfig) -> dict[str, Any]:
        targets = {} if self.targets is None else {"targets": _parse_targets(self.targets, config)}
        return self._typed() | targets

    def _check_agree(self, lora: Lora, config: ModelConfig) -> None:
        own = vars(lora) | {"targets": _parse_targets(",".join(lora.targets), config)}
        for name, value in self._given(config).items():
            if value != own[name]:
                shown = ",".join(own[name]) if name == "targets" else own[name]
                raise GradgateError(
                    f"{_FLAGS[name]} differs from the adapter that is being continued, which has "
                    f"{name.replace('_', '-')} {shown}; leave the flag out."
                )


def _parse_targets(text: str, config: ModelConfig) -> tuple[str, ...]:
    """In the order of use, so that the order typed has no say in the initial weights."""
    if text.strip().lower() == "all-linear":  # PEFT's word, which leaves out the head
        return tuple(config.projections)
    short = {path: name for name, path in config.projections.items()}
    typed = (name.strip() for name in text.split(","))
    names = [short.get(name, name.removesuffix("_proj")) for name in typed]
    for name in names:
        check_choice("Each of --lora-targets", name, tuple(config.projections))
    return tuple(name for name in config.projections if name in names)
