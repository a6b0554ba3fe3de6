"""Named models to train from scratch, and the settings that suit each kind of run."""

from dataclasses import dataclass, replace
from functools import partial

from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.families.llama import Llama
from gradgate.oracle.spec.families.qwen3 import Qwen3
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.rope import Rope
from gradgate.training.settings import Settings

RATE_POWER = 0.75  # the rates of each family's presets fall about as this power of their widths

_pre_training = partial(Settings, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1, l2wrap=False)


@dataclass(frozen=True)
class Preset:
    """A model's sizes and its settings. Its vocabulary is the tokenizer's unless it is fixed."""

    config: RwkvConfig | TransformerConfig
    settings: Settings
    fixed_vocabulary: bool = False

    def resized(self, width: int | None, layers: int | None) -> "Preset":
        """The preset with another width or depth, and the rate that suits that width."""
        config = self.config
        if width and width != config.width:
            config = config.with_width(width)
        if layers:
            config = config.with_depth(layers)
        lr = self.settings.lr * (self.config.width / config.width) ** RATE_POWER
        return replace(self, config=config, settings=replace(self.settings, lr=float(f"{lr:.2g}")))


PRESETS = {
    "rwkvx-tiny": Preset(
        RwkvConfig(
            vocab_size=256,
            width=64,
            ffn_width=256,
            low_rank=LowRank.for_width(64),
            rwkv_blocks=2,
            attention_blocks=1,
            chunk=16,
            top_k=2,
        ),
        Settings(steps=200, batch_size=8, seq_len=64, lr=6e-3, optimizer="muon"),
    ),
    "rwkvx-small": Preset(
        RwkvConfig(
            vocab_size=256,
            width=512,
            ffn_width=2048,
            low_rank=LowRank(w=64, a=64, v=64, g=128),
            rwkv_blocks=6,
            attention_blocks=2,
            chunk=64,
            top_k=2,
        ),
        Settings(steps=600, batch_size=16, seq_len=512, lr=6e-4),
    ),
    "rwkv7-0.1b": Preset(
        RwkvConfig.rwkv7(blocks=12, width=768),
        Settings(steps=10_000, batch_size=16, seq_len=512, lr=6e-4),
        fixed_vocabulary=True,
    ),
    "rwkv7-1.5b": Preset(
        RwkvConfig.rwkv7(blocks=24, width=2048),
        Settings(steps=10_000, batch_size=1, seq_len=4096, lr=3e-4, accumulation_steps=4),
        fixed_vocabulary=True,
    ),
    "rwkv7-7b": Preset(
        RwkvConfig.rwkv7(blocks=32, width=4096),
        Settings(steps=10_000, batch_size=1, seq_len=4096, lr=2e-4, accumulation_steps=4),
        fixed_vocabulary=True,
    ),
    "llama-tiny": Preset(
        Llama(
            vocab_size=256,
            width=64,
            ffn_width=192,
            layers=2,
            heads=4,
            kv_heads=2,
            head_size=16,
        ),
        _pre_training(
            steps=600, batch_size=8, seq_len=64, lr=6e-3, warmup_steps=30, optimizer="muon"
        ),
    ),
    "llama-small": Preset(
        Llama(
            vocab_size=256,
            width=512,
            ffn_width=1536,
            layers=8,
            heads=8,
            kv_heads=4,
            head_size=64,
        ),
        _pre_training(
            steps=600, batch_size=16, seq_len=512, lr=1e-3, warmup_steps=60, optimizer="muon"
        ),
    ),
    "qwen3-0.6b": Preset(
        Qwen3(
            vocab_size=151_936,
            width=1024,
            ffn_width=3072,
            layers=28,
            heads=16,
            kv_heads=8,
            head_size=128,
            rope=Rope(theta=1e6),
            tied=True,
        ),
        _pre_training(
            steps=10_000,
            batch_size=4,
            seq_len=2048,
            lr=4e-4,
            accumulation_steps=8,
            warmup_steps=200,
        ),
        fixed_vocabulary=True,
    ),
}
DEFAULT_PRESET = "rwkvx-tiny"


def fine_tuning(config: ModelConfig, seq_len: int) -> Settings:
    """The default settings for a trained model. Unless its family sets `steps`, the data does."""
    return Settings(**{"steps": 1, **config.tuning_defaults}, seq_len=seq_len, l2wrap=config.l2wrap)
