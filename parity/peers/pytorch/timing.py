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
from gradgate.oracle.spec.parameters import Parameter, parameter_table
from gradgate.parity.bench.launch_peer import OUT_OF_MEMORY, Answer
from gradgate.parity.peers.pytorch.model import model_loss
from gradgate.parity.peers.pytorch.wkv import wkv
from gradgate.parity.peers.updaters import Updater

Spec = Mapping[str, Any]
Workload = Callable[[], object]

WARM_UPS = 3
FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def measure(spec: Spec, device: torch.device, wait_for_turn: Callable[[], None]) -> dict[str, Any]:
    wait_for_turn()
    torch.set_float32_matmul_precision("high")  # tensor cores for the few float32 matmuls
    torch.manual_seed(0)
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        if spec["kind"] == "wkv":
            return time_steps(_wkv(spec, device), spec["steps"], device)
        return fitted(spec, lambda spec: time_steps(_model(spec, device), spec["steps"], device))


def fitted(spec: Spec, time_model: Callable[[Spec], Answer]) -> Answer:
    """Time a model. If it does not fit, though it has the GPU alone, it recomputes activations."""
    with suppress(torch.OutOfMemoryError):
        return time_model(spec)
    if spec["alone"] and not spec["recompute"]:
        gc.collect()
        torch.cuda.empty_cache()
        with suppress(torch.OutOfMemoryError):
            return time_model({**spec, "recompute": True}) | {"variant": "recomputing"}
    return OUT_OF_MEMORY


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


def _wkv(spec: Spec, device: torch.device) -> Workload:
    def noise() -> Tensor:
        shape = spec["B"], spec["T"], spec["H"], HEAD_SIZE
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    key, w = torch.nn.functional.normalize(noise(), dim=-1), -0.5 - noise().abs()
    inputs = [noise(), w, noise(), noise(), -key, key * noise().sigmoid()]
    dy, inputs = noise(), [x.requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(wkv(*inputs), inputs, dy)


def _model(spec: Spec, device: torch.device) -> Workload:
    config = RwkvConfig.from_dict(spec["config"])
    table = parameter_table(config)
    weights = {name: random_weight(p, config, device) for name, p in table.items()}
    input_ids, targets = torch.randint(config.vocab_size, (2, spec["B"], spec["T"]), device=device)
    updater = Updater(list(weights.values()))

    def gradients() -> None:
        updater.clear()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model_loss(input_ids, targets, weights, config, spec["recompute"])
        loss.backward()

    def step() -> None:
        gradients()
        updater.update()

    return {"gradients": gradients, "step": step}[spec["kind"]]


def random_weight(parameter: Parameter, config: RwkvConfig, device: torch.device) -> Tensor:
    if len(parameter.shape) == 2:
        return (torch.randn(parameter.shape, device=device) * config.width**-0.5).requires_grad_()
    return torch.rand(parameter.shape, device=device, requires_grad=True)
