"""Builds a workload on random data, and times it."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import Parameter, parameter_table
from gradgate.parity.peers.pytorch.model import attention, model_loss
from gradgate.parity.peers.pytorch.wkv import wkv

Spec = Mapping[str, Any]
Workload = Callable[[], object]

WARM_UPS = 3
FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class Updater:
    """Clipping and fused AdamW."""

    def __init__(self, weights: list[Tensor]) -> None:
        adamw = AdamW(lr=1e-5)
        settings = adamw.lr, (adamw.beta1, adamw.beta2), adamw.eps, adamw.weight_decay
        self._optimizer = torch.optim.AdamW(weights, *settings, fused=True)
        self._weights, self._max_norm = weights, adamw.max_grad_norm

    def clear(self) -> None:
        self._optimizer.zero_grad()

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self._weights, self._max_norm)
        self._optimizer.step()


def measure(spec: Spec, device: torch.device) -> dict[str, Any]:
    """Time a workload. A model recomputes its activations only if they do not fit."""
    torch.manual_seed(0)
    build = _op if spec["kind"] in ("wkv", "moba") else _model
    with sdpa_kernel(attention_backends(spec["kind"], device), set_priority=True):
        with suppress(torch.OutOfMemoryError):
            return time_steps(build(spec, device), spec["steps"], device)
        if build is _model:
            gc.collect()
            torch.cuda.empty_cache()
            with suppress(torch.OutOfMemoryError):
                answer = time_steps(_model(spec, device, recompute=True), spec["steps"], device)
                return answer | {"variant": "recomputing"}
    return {"error": "PyTorch ran out of GPU memory."}


def attention_backends(kind: str, device: torch.device) -> list[SDPBackend]:
    """Return SDPA's allowed back ends. The op alone is reported as cuDNN's, so it has no other."""
    only_cudnn = kind == "moba" and device.type == "cuda"
    return [SDPBackend.CUDNN_ATTENTION] if only_cudnn else FASTEST_FIRST


def time_steps(workload: Workload, steps: int, device: torch.device) -> dict[str, Any]:
    """Return the median ms and, on a GPU, the allocator's peak GiB, both after the warm-ups."""

    def seconds() -> float:
        start = time.perf_counter()
        workload()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    for _ in range(WARM_UPS):
        seconds()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    answer = {"ms": round(1e3 * statistics.median(seconds() for _ in range(steps)), 3)}
    if device.type == "cuda":
        answer["gib"] = round(torch.cuda.max_memory_allocated(device) / 2**30, 3)
    return answer


def _op(spec: Spec, device: torch.device) -> Workload:
    def noise() -> Tensor:
        shape = spec["B"], spec["T"], spec["H"], spec.get("N", HEAD_SIZE)
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    op: Callable[..., Tensor]
    if spec["kind"] == "wkv":
        key, w = torch.nn.functional.normalize(noise(), dim=-1), -0.5 - noise().abs()
        op, inputs = wkv, [noise(), w, noise(), noise(), -key, key * noise().sigmoid()]
    else:
        op, inputs = attention, [noise(), noise(), noise()]
    dy, inputs = noise(), [x.requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(op(*inputs), inputs, dy)


def _model(spec: Spec, device: torch.device, recompute: bool = False) -> Workload:
    config = RwkvConfig.from_dict(spec["config"])
    weights = {name: _random(p, config, device) for name, p in parameter_table(config).items()}
    input_ids, targets = torch.randint(config.vocab_size, (2, spec["B"], spec["T"]), device=device)
    updater = Updater(list(weights.values()))

    def gradients() -> None:
        updater.clear()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model_loss(input_ids, targets, weights, config, recompute)
        loss.backward()

    def step() -> None:
        gradients()
        updater.update()

    return {"gradients": gradients, "step": step}[spec["kind"]]


def _random(parameter: Parameter, config: RwkvConfig, device: torch.device) -> Tensor:
    if len(parameter.shape) == 2:
        return (torch.randn(parameter.shape, device=device) * config.width**-0.5).requires_grad_()
    return torch.rand(parameter.shape, device=device, requires_grad=True)
