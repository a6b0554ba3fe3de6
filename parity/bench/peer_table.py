"""The other implementations that `bench --peers` times."""

from typing import Literal, NamedTuple


class Peer(NamedTuple):
    """`module` runs the peer, and the version of `package` is the one that follows its `title`."""

    title: str
    module: str
    package: str
    precision: Literal["bfloat16", "fp8"] = "bfloat16"

    def competes_with(self, precision: str) -> bool:
        """Say if it stands beside our step in `precision`. An FP8 peer stands beside `fp8` only."""
        return self.precision in ("bfloat16", precision)


PYTORCH, TRANSFORMER, RWKV_LM, ALBATROSS, OPS = (
    f"gradgate.parity.peers.{name}"
    for name in ("pytorch", "transformer", "rwkv_lm", "albatross", "ops")
)
PEERS = {
    "pytorch": Peer("plain PyTorch", PYTORCH, "torch"),
    "rwkv-lm": Peer("RWKV-LM", RWKV_LM, "rwkv_lm"),
    "rwkv-lm-fp8": Peer("RWKV-LM + FP8 torchao", RWKV_LM, "torchao", "fp8"),
    "compile": Peer("torch.compile", TRANSFORMER, "torch"),
    "compile-liger": Peer("torch.compile + Liger", TRANSFORMER, "liger_kernel"),
    "torchao-tensorwise": Peer("tensorwise FP8 torchao", TRANSFORMER, "torchao", "fp8"),
    "torchao-rowwise": Peer("rowwise FP8 torchao", TRANSFORMER, "torchao", "fp8"),
    "peft": Peer("PEFT", TRANSFORMER, "peft"),
    "peft-liger": Peer("PEFT + Liger", TRANSFORMER, "liger_kernel"),
    "unsloth": Peer("Unsloth", TRANSFORMER, "unsloth"),
    "unsloth-qla": Peer("Unsloth + FlashQLA", TRANSFORMER, "unsloth"),
    "unsloth-fp8": Peer("FP8 Unsloth", TRANSFORMER, "unsloth", "fp8"),
    "transformers-static": Peer("compiled transformers", TRANSFORMER, "transformers"),
    "albatross": Peer("Albatross", ALBATROSS, "albatross"),
    "albatross-fp32": Peer("Albatross with float32 states", ALBATROSS, "albatross"),
    "flash-qla": Peer("FlashQLA", OPS, "flash_qla"),
    "fla": Peer("flash-linear-attention", OPS, "fla"),
    "fla-tilelang": Peer("flash-linear-attention on TileLang", OPS, "tilelang"),
    "rwkv-lm-wkv": Peer("RWKV-LM's kernel", OPS, "rwkv_lm"),
    "wind-rwkv": Peer("wind_rwkv", OPS, "wind_rwkv"),
    "cudnn": Peer("cuDNN attention", OPS, "cudnn"),
    "flash-moba": Peer("FlashMoBA", OPS, "flash_moba"),
}
