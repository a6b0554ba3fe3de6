"""Builds a workload on random data, and times it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.oracle.spec.parameters import Parameter, parameter_table
from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers.pytorch.model import model_loss
from gradgate.parity.peers.pytorch.wkv import wkv
from gradgate.parity.peers.timing import FASTEST_FIRST, Workload, fitted, time_steps
from gradgate.parity.peers.updaters import Updater


def measure(spec: Spec, device: torch.device, wait_for_turn: Callable[[], None]) -> dict[str, Any]:
    wait_for_turn()
    torch.set_float32_matmul_precision("high")  # tensor cores for the few float32 matmuls
    torch.manual_seed(0)
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        if spec["kind"] == "wkv":
            return time_steps(_wkv(spec, device), spec["steps"], device)
        return fitted(spec, lambda spec: time_steps(_model(spec, device), spec["steps"], device))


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
