"""RWKV-7, and RWKV-X, which has attention blocks among those of RWKV-7."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple, Self

from gradgate.oracle.spec.config import Ends, ModelConfig
from gradgate.oracle.spec.errors import GradgateError, check_size
from gradgate.oracle.spec.layers import (
    HEAD_SIZE,
    STATE,
    Attention,
    ChannelMix,
    Layer,
    LayerNorm,
    Linear,
    LowRank,
    Sublayer,
    TimeMix,
)
from gradgate.oracle.spec.parameters import parameter_table

# RWKV-X's scripts train with blocks of 2,048 and a moba_topk of 3, which counts the query's own.
RWKVX_CHUNK, RWKVX_TOP_K = 2048, 2


class Block(NamedTuple):
    """One layer as RWKV's checkpoints count it: its kind, its number among those, its prefix."""

    kind: Literal["rwkv", "attention"]
    number: int
    prefix: str


@dataclass(frozen=True)
class RwkvConfig(ModelConfig):
    """RWKV's config. MoBA takes `top_k` earlier blocks of `chunk` tokens, or with 0 all."""

    family = initialization = "rwkv"
    gguf_architecture = "rwkv7"
    export_dtype = "bfloat16"
    l2wrap = implies_world_tokenizer = True
    projections: ClassVar = {  # in an attention block, `r` is the query
        **{name[0]: f"att.{name}" for name in ("receptance", "key", "value", "output")},
        "up": "ffn.key",
        "down": "ffn.value",
    }

    low_rank: LowRank
    rwkv_blocks: int
    attention_blocks: int = 0
    chunk: int = RWKVX_CHUNK
    top_k: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in {
            "rwkv_blocks": 1,
            "chunk": 1,
            "attention_blocks": 0,
            "top_k": 0,
        }.items():
            check_size(name, getattr(self, name), least)
        for name, rank in self.low_rank._asdict().items():
            check_size(f"low_rank.{name}", rank, least=1)
        if self.width % HEAD_SIZE:
            raise GradgateError(
                f"Width {self.width} is not a multiple of {HEAD_SIZE}, the supported head size."
            )
        if self.attention_blocks > self.rwkv_blocks:
            raise GradgateError(
                f"{self.attention_blocks} attention blocks need at least as many RWKV blocks, "
                f"not {self.rwkv_blocks}."
            )
        if self.segment and self.attention_blocks:
            raise GradgateError("Attention needs a whole row, so RWKV-X takes no segments.")
        if self.train_only == "attention" and not self.attention_blocks:
            raise GradgateError("RWKV-7 has no attention blocks to train; add some first.")
        if self.train_only == "attention" and self.quantize:
            raise GradgateError("Attention blocks cannot be trained in a quantised model.")

    @classmethod
    def rwkv7(cls, blocks: int, width: int) -> Self:
        """RWKV-LM's proportions, with the World vocabulary."""
        return cls(65_536, width, 4 * width, LowRank.for_width(width), blocks)

    def with_width(self, width: int) -> Self:
        """The model at another width, in RWKV-LM's proportions."""
        return replace(self, width=width, ffn_width=4 * width, low_rank=LowRank.for_width(width))

    def with_depth(self, layers: int) -> Self:
        """The model at another depth. Attention keeps its share, as far as it divides evenly."""
        if self.attention_blocks and layers < 2:
            raise GradgateError("RWKV-X needs at least 2 layers: one of RWKV, one of attention.")
        wanted = math.ceil(layers * self.attention_blocks / self.layer_count)
        even = (n for n in range(min(wanted, layers // 2), 0, -1) if layers % n == 0)
        attention = next(even, 0)
        return replace(self, rwkv_blocks=layers - attention, attention_blocks=attention)

    @property
    def prefix(self) -> str:
        """What stands before RWKV-7's names in a checkpoint."""
        return "rwkv." if self.attention_blocks else ""

    @property
    def ends(self) -> Ends:
        root, C = self.prefix, self.width
        first, last = LayerNorm(f"{root}blocks.0.ln0", C), LayerNorm(f"{root}ln_out", C)
        return Ends(f"{root}emb.weight", last, f"{root}head.weight", embedding_norm=first)

    @property
    def layer_count(self) -> int:
        """The blocks that run. RWKV-X ends with an attention block, and skips any after it."""
        attention = self.attention_blocks
        return self.rwkv_blocks + (attention and attention - self.rwkv_blocks % attention)

    def block(self, index: int) -> Block:
        """The block at this depth. Attention blocks follow equally long runs of RWKV blocks."""
        run = self.rwkv_blocks // max(self.attention_blocks, 1)
        earlier, place = divmod(index, run + 1)
        if place == run:
            return Block("attention", earlier, f"moba.{earlier}.")
        return Block("rwkv", index - earlier, f"{self.prefix}blocks.{index - earlier}.")

    @property
    def blocks(self) -> list[Block]:
        return list(map(self.block, range(self.layer_count)))

    def layer_spec(self, index: int) -> Layer:
        (kind, number, prefix), C, F = self.block(index), self.width, self.ffn_width
        r, k, v, o, up, down = (
            Linear(prefix + path, target, *{"up": (F, C), "down": (C, F)}.get(target, (C, C)))
            for target, path in self.projections.items()
        )
        mixer = (
            TimeMix(f"{prefix}att.", r, k, v, o, self.low_rank, number == 0, self.has_state)
            if kind == "rwkv"
            else Attention(
                (r, k, v), o, HEAD_SIZE, C // HEAD_SIZE, chunk=self.chunk, top_k=self.top_k
            )
        )
        ln1, ln2 = LayerNorm(f"{prefix}ln1", C), LayerNorm(f"{prefix}ln2", C)
        channel_mix = ChannelMix(f"{prefix}ffn.x_k", up, down)
        return Layer(prefix, (Sublayer(ln1, mixer), Sublayer(ln2, channel_mix)))

    def spare_names(self) -> set[str]:
        """The unused tensors: block 0's value blend, and the blocks that RWKV-X skips."""
        names = [*parameter_table(replace(self, attention_blocks=0, train_only=None))]
        names += [f"blocks.0.att.v{i}" for i in range(3)]
        return {self.prefix + name for name in names} - parameter_table(self).keys()

    def trains(self, name: str) -> bool:
        if not self.trains_base:
            return name.endswith(STATE) or super().trains(name)
        return self.train_only != "attention" or name.startswith("moba.")

    def lr_scale(self, name: str) -> float:
        return 2.0 if name.endswith("att.w0") else 1.0

    @property
    def moba(self) -> tuple[int, int] | tuple[None, None]:
        return (self.chunk, self.top_k) if self.attention_blocks else (None, None)

    def with_moba(self, chunk: int | None, top_k: int | None) -> Self:
        return replace(
            self,
            chunk=self.chunk if chunk is None else chunk,
            top_k=self.top_k if top_k is None else top_k,
        )

    def grown(self, attention_blocks: int) -> tuple[Self, dict[str, str]]:
        """Add attention blocks. As in RWKV-X, each copies the six matrices of the block before."""
        if self.attention_blocks:
            return super().grown(attention_blocks)
        if not self.trains_base:
            raise GradgateError(
                "--add-attention grows a plain model, without an adapter, a state or --quantize."
            )
        if attention_blocks < 1 or self.rwkv_blocks % attention_blocks:
            even = [n for n in range(1, self.rwkv_blocks + 1) if self.rwkv_blocks % n == 0]
            raise GradgateError(
                f"--add-attention must divide the model's {self.rwkv_blocks} blocks evenly, so be "
                f"one of {', '.join(map(str, even))}, not {attention_blocks}."
            )
        new = replace(self, attention_blocks=attention_blocks, chunk=RWKVX_CHUNK, top_k=RWKVX_TOP_K)
        origins = {new.prefix + name: name for name in parameter_table(self)}
        for earlier, layer in pairwise(new.layer_specs):
            if isinstance(layer.token_mixer, Attention):
                pairs = zip(layer.linears, earlier.linears, strict=True)
                origins |= {own.weight: origins[copied.weight] for own, copied in pairs}
        return new, origins

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return super().from_dict(stored | {"low_rank": LowRank(**stored["low_rank"])})

    @property
    def title(self) -> str:
        return "RWKV-X" if self.attention_blocks else "RWKV-7"

    @property
    def layer_summary(self) -> str:
        blocks = f"{self.rwkv_blocks} RWKV blocks"
        if not self.attention_blocks:
            return blocks + (f" in segments of {self.segment:,} tokens" if self.segment else "")
        reach = f"chunk {self.chunk}, top-k {self.top_k}" if self.top_k else "dense"
        return f"{blocks} and {self.attention_blocks} attention ({reach})"

    @property
    def tuning_defaults(self) -> dict[str, Any]:
        lr = 0.1 if self.has_state else 2e-4 if self.lora else 5e-5
        return {"steps": 500, "batch_size": 4, "lr": lr}

    def export_refusal(self, format: str) -> str | None:
        if self.has_state and format != "pth":
            return f"{format} cannot hold this model's learnt state; end --out in .pth."
        refusals = {"entrenar": "entrenar's seven modules are a transformer's; export RWKV as pth."}
        if self.attention_blocks:
            refusals["hf"] = "flash-linear-attention has no RWKV-X; end --out in .pth."
            refusals["gguf"] = "llama.cpp does not run RWKV-X; end --out in .pth."
        return refusals.get(format)

    def shallow(self) -> Self:
        """Keep up to three RWKV blocks, since the first and the last differ from the others."""
        blocks, attention_blocks = min(self.rwkv_blocks, 3), min(self.attention_blocks, 1)
        return replace(self, rwkv_blocks=blocks, attention_blocks=attention_blocks)

    def miniature(self) -> Self:
        return replace(
            self,
            vocab_size=75,
            width=128,
            ffn_width=72 + self.ffn_width % 8,
            low_rank=LowRank(w=24, a=9, v=12, g=40),
            rwkv_blocks=2,
            attention_blocks=0 if self.segment else 2,
            chunk=12,
            top_k=2,
            segment=self.segment and 64,
        )
