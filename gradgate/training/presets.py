"""Named models to train from scratch, each with settings that suit it."""

from dataclasses import dataclass

from gradgate.training.settings import Settings
from oracle.spec.config import LowRank, RwkvConfig


@dataclass(frozen=True)
class Preset:
    """Unless its vocabulary is fixed, the model takes the tokenizer's."""

    config: RwkvConfig
    settings: Settings
    fixed_vocabulary: bool = False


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
        Settings(steps=200, batch_size=8, seq_len=64, lr=6e-3),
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
}
DEFAULT_PRESET = "rwkvx-tiny"

# For a model that is already trained.
FINE_TUNING = Settings(steps=500, batch_size=4, seq_len=512, lr=5e-5)
