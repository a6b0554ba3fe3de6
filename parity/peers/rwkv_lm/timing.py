"""Gives RWKV-LM's model our shapes and random weights, and times its step."""

import copy
import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers.checks import check_in_fp8, check_learning
from gradgate.parity.peers.pytorch.model import channel_mix_input
from gradgate.parity.peers.pytorch.timing import random_weight
from gradgate.parity.peers.rwkv_lm import checkout
from gradgate.parity.peers.timing import fitted, time_steps
from gradgate.parity.peers.updaters import MasterUpdater


class Training:
    """RWKV-LM's training step. The `MasterUpdater` does what DeepSpeed does for it on one GPU."""

    def __init__(self, template: Any, config: RwkvConfig, spec: Spec, device: torch.device) -> None:
        torch.manual_seed(0)
        self._model = model = copy.deepcopy(template)
        model.blocks.extend(copy.deepcopy(model.blocks[1]) for _ in range(config.rwkv_blocks - 2))
        weights = []
        for name, parameter in parameter_table(config).items():
            weights.append(nn.Parameter(random_weight(parameter, config, device).bfloat16()))
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, weights[-1])
        model.to(device, torch.bfloat16)
        if spec["peer"] == "rwkv-lm-fp8":
            _use_fp8(model)
        if spec["recompute"]:
            for block in model.blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=True)
        self._batch = torch.randint(config.vocab_size, (2, spec["B"], spec["T"]), device=device)
        self._updater = MasterUpdater(weights)
        self.losses: list[Tensor] = []

    def step(self) -> None:
        self._updater.clear()
        loss = self._model.training_step(self._batch, 0)
        loss.backward()
        self._updater.update()
        self.losses.append(loss.detach())


def two_blocks(config: RwkvConfig, T: int) -> Any:
    """Build its model with the first block and one other. Its initialisation is slow.

    Each weight is replaced later, so only the width matters.
    """
    sizes = {"n_layer": 2, "n_embd": config.width, "head_size": HEAD_SIZE, "ctx_len": T}
    arguments = SimpleNamespace(**sizes, vocab_size=1, my_testing="x070", grad_cp=0)
    return checkout.model_module().RWKV(arguments)


def measure(spec: Spec, device: torch.device, wait_for_turn: Callable[[], None]) -> dict[str, Any]:
    """Time a step. Before `wait_for_turn`, a model of two blocks compiles every kernel."""
    config = RwkvConfig.from_dict(spec["config"])
    template = two_blocks(config, spec["T"])
    Training(template, replace(config, rwkv_blocks=2), spec, device).step()
    gc.collect()
    torch.cuda.empty_cache()
    wait_for_turn()

    def time_model(spec: Spec) -> dict[str, Any]:
        training = Training(template, config, spec, device)
        answer = time_steps(training.step, spec["steps"], device)
        check_learning(training.losses, config.vocab_size)
        return answer

    return fitted(spec, time_model)


def _use_fp8(model: Any) -> None:
    """Put the large matmuls in FP8, and compile each with its casts.

    Its channel mix is one C++ op with the matmuls inside, so a compiled one takes its place.
    """
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model)
    check_in_fp8(model)
    model.head.compile(dynamic=False)
    for block in model.blocks:
        for linear in block.att.receptance, block.att.key, block.att.value, block.att.output:
            linear.compile(dynamic=False)
        block.ffn.forward = MethodType(torch.compile(_channel_mix, dynamic=False), block.ffn)


def _channel_mix(ffn: Any, x: Tensor) -> Tensor:
    return ffn.value(ffn.key(channel_mix_input(x, ffn.x_k)).relu().square())
