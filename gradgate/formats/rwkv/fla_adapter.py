"""PEFT adapters for flash-linear-attention's RWKV-7, whose modules have other names than ours."""

from collections.abc import Mapping
from dataclasses import fields
from typing import ClassVar

from gradgate.formats.huggingface.adapter import Adapter
from gradgate.formats.huggingface.prefixes import names_in, tuned_like
from gradgate.formats.rwkv.fla_config import FLA_CONFIG
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import Ends, ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.rwkv import Block, RwkvConfig
from gradgate.oracle.spec.layers import Attention


class _FlaModules(RwkvConfig):
    """RWKV-7 with fla's names for the modules that an adapter can change."""

    peft_task = "CAUSAL_LM"
    projections: ClassVar = RwkvConfig.projections | {c: f"attn.{c}_proj" for c in "rkvo"}

    @property
    def ends(self) -> Ends:
        return super().ends._replace(embedding="model.embeddings.weight", head="lm_head.weight")

    def block(self, index: int) -> Block:
        return Block("rwkv", index, f"model.layers.{index}.")


def fit_adapter(adapter: Adapter, model: ModelConfig) -> tuple[ModelConfig, dict[str, Array]]:
    """`Adapter.fitted_to`, which for RWKV-7 also takes fla's names."""
    if not (_is_rwkv7(model) and any(".layers." in name for name in adapter.tensors)):
        return adapter.fitted_to(model)
    if any("_lora.lora." in name for name in adapter.tensors):
        raise GradgateError(
            f"{adapter.folder.name} adapts RWKV's low-rank matrices too, but gradgate adapts only "
            "r_proj, k_proj, v_proj, o_proj, key and value."
        )
    theirs, weights = adapter.fitted_to(_with_fla_modules(model))
    ours = tuned_like(model, theirs)
    return ours, {name: weights[other] for name, other in names_in(ours, theirs).items()}


def named_as_its_base(
    config: ModelConfig, weights: Weights, model_files: Mapping[str, str]
) -> tuple[ModelConfig, Weights]:
    """An adapter's config and weights, with fla's names if its base came in fla's layout."""
    if not (FLA_CONFIG in model_files and _is_rwkv7(config)):
        return config, weights
    theirs = _with_fla_modules(config)
    return theirs, {other: weights[name] for name, other in names_in(config, theirs).items()}


def _is_rwkv7(config: ModelConfig) -> bool:
    return config.is_recurrent and not config.mixers(Attention)


def _with_fla_modules(config: ModelConfig) -> ModelConfig:
    return _FlaModules(**{field.name: getattr(config, field.name) for field in fields(config)})
