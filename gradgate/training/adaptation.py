"""Which of a model's weights a run trains: a new adapter, the one it has, or all of them."""

from dataclasses import dataclass, replace
from typing import Any

from oracle.spec.config import ModelConfig, RwkvConfig
from oracle.spec.errors import GradgateError, check_choice
from oracle.spec.transformer import PROJECTIONS, Lora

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
        return [_FLAGS[name] for name in self._given()]

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        """A quantised model gets an adapter even if no flag asks for one."""
        if isinstance(config, RwkvConfig):
            if self.named:
                raise GradgateError(f"{self.named[0]} is for transformers; RWKV is trained whole.")
            return config
        if self.rank == 0:
            held = {"a quantised model": config.quantize, "an adapter": config.lora}
            if against := self.named + [what for what, present in held.items() if present]:
                raise GradgateError(
                    f"--lora-rank 0 trains every weight, which does not go with {against[0]}."
                )
        if config.lora:
            self._check_agree(config.lora)
        elif self.named or config.quantize:
            return replace(config, lora=Lora(**self._given()))
        return config

    def _given(self) -> dict[str, Any]:
        targets = None if self.targets is None else _parse_targets(self.targets)
        values = vars(self) | {"rank": self.rank or None, "targets": targets}
        return {name: value for name, value in values.items() if value is not None}

    def _check_agree(self, lora: Lora) -> None:
        own = vars(lora) | {"targets": _parse_targets(",".join(lora.targets))}
        for name, value in self._given().items():
            if value != own[name]:
                shown = ",".join(own[name]) if name == "targets" else own[name]
                raise GradgateError(
                    f"{_FLAGS[name]} differs from the adapter that is being continued, which has "
                    f"{name.replace('_', '-')} {shown}; leave the flag out."
                )


def _parse_targets(text: str) -> tuple[str, ...]:
    """In the order of use, so that the order typed has no say in the initial weights."""
    names = [name.strip().removesuffix("_proj") for name in text.split(",")]
    for name in names:
        check_choice("Each of --lora-targets", name, tuple(PROJECTIONS))
    return tuple(name for name in PROJECTIONS if name in names)
