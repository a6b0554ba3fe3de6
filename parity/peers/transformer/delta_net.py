"""Gives transformers' Qwen3.5 the convolution and the gated norm of flash-linear-attention.

transformers takes that package's delta rule by itself, which hands it on to FlashQLA.
"""

from typing import Any

from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5


def use_fused_kernels() -> None:
    modeling_qwen3_5.causal_conv1d_fn = _convolve
    modeling_qwen3_5.Qwen3_5RMSNormGated.forward = _normalize


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **_: Any) -> Tensor:
    """x (B,C,T), a view of (B,T,C) -> y, likewise."""
    y, _state = causal_conv1d(x.mT, weight, bias, activation=activation)
    return y.mT


def _normalize(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    return rms_norm_gated(x, gate, norm.weight, None, eps=norm.variance_epsilon)
