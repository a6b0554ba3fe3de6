"""The lines that say which model a run trains."""

from gradgate.terminal import say
from oracle.spec.config import ModelConfig, RwkvConfig
from oracle.spec.parameters import parameter_count, trainable_table
from oracle.spec.transformer import TransformerConfig


def show_model(config: ModelConfig) -> None:
    if isinstance(config, RwkvConfig):
        _show_rwkv(config)
    else:
        _show_transformer(config)


def _show_rwkv(config: RwkvConfig) -> None:
    name, attention = "RWKV-7", ""
    if config.attention_blocks:
        reach = f"chunk {config.chunk}, top-k {config.top_k}" if config.top_k else "dense"
        name, attention = "RWKV-X", f" and {config.attention_blocks} attention ({reach})"
    say(
        f"Model  {name}, {parameter_count(config):,} parameters: width {config.width}, "
        f"{config.rwkv_blocks} RWKV blocks{attention}"
    )


def _show_transformer(config: TransformerConfig) -> None:
    trained = sum(parameter.size for parameter in trainable_table(config).values())
    own = parameter_count(config) - trained if config.lora else trained
    held = f"projections in {config.quantize}" if config.quantize else "frozen"
    say(
        f"Model  {config.family.title()}, {own:,} parameters: width {config.width}, "
        f"{config.layers} layers, {held if config.lora else 'all trained'}"
    )
    if lora := config.lora:
        stabilized = ", rank-stabilised" if lora.rank_stabilized else ""
        say(
            f"LoRA   {trained:,} parameters on {','.join(lora.targets)}: "
            f"rank {lora.rank}, alpha {lora.alpha:g}{stabilized}"
        )
