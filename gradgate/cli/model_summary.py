"""The lines that say which model a run trains."""

from gradgate.cli.data_summary import plural
from gradgate.oracle.spec.config import ModelConfig, RwkvConfig
from gradgate.oracle.spec.parameters import parameter_count, trainable_table
from gradgate.terminal import say


def show_model(config: ModelConfig) -> None:
    trained = sum(parameter.size for parameter in trainable_table(config).values())
    own = parameter_count(config) - (0 if config.trains_base else trained)
    held = f"projections in {config.quantize}" if config.quantize else "frozen"
    if isinstance(config, RwkvConfig):
        name = "RWKV-X" if config.attention_blocks else "RWKV-7"
        layers = _blocks(config) + ("" if config.trains_base else f", {held}")
    else:
        name = config.family.title()
        layers = f"{config.layers} layers, {held if config.lora else 'all trained'}"
    say(f"Model  {name}, {own:,} parameters: width {config.width}, {layers}")
    if lora := config.lora:
        stabilized = ", rank-stabilised" if lora.rank_stabilized else ""
        rows = f", and the rows of {plural(len(lora.tokens), 'token')}" if lora.tokens else ""
        say(
            f"LoRA   {trained:,} parameters on {','.join(lora.targets)}: "
            f"rank {lora.rank}, alpha {lora.alpha:g}{stabilized}{rows}"
        )
    elif isinstance(config, RwkvConfig) and config.train_only:
        part = "the starting state" if config.has_state else "the attention blocks"
        say(f"Only   {trained:,} parameters are trained: {part}")


def _blocks(config: RwkvConfig) -> str:
    blocks = f"{config.rwkv_blocks} RWKV blocks"
    if not config.attention_blocks:
        return blocks + (f" in segments of {config.segment:,} tokens" if config.segment else "")
    reach = f"chunk {config.chunk}, top-k {config.top_k}" if config.top_k else "dense"
    return f"{blocks} and {config.attention_blocks} attention ({reach})"
