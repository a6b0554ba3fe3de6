"""Builds a training step on random tokens, and times it."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from gradgate.oracle.spec.families import TRANSFORMERS
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers.checks import check_learning
from gradgate.parity.peers.timing import FASTEST_FIRST, time_steps
from gradgate.parity.peers.transformer import compiled, peers
from gradgate.parity.peers.transformer.base_model import random_folder
from gradgate.parity.peers.transformer.peers import Model, unwrapped
from gradgate.parity.peers.updaters import MasterUpdater, Updater

PEERS = {
    "peft": peers.Peft,
    "peft-liger": peers.PeftLiger,
    "unsloth": peers.Unsloth,
    "unsloth-qla": peers.UnslothQla,
    "unsloth-fp8": peers.UnslothFp8,
    "compile": compiled.Compiled,
    "compile-liger": compiled.CompiledLiger,
    "torchao-tensorwise": compiled.Tensorwise,
    "torchao-rowwise": compiled.Rowwise,
}


class Training:
    """A peer's training step, under autocast.

    An adapter is float32, as in transformers' `Trainer`. Without one the weights are bfloat16 and
    have float32 masters, so that the residual stream is bfloat16, like ours.
    """

    def __init__(self, spec: Spec, device: torch.device) -> None:
        config = TRANSFORMERS[spec["config"]["family"]].from_dict(spec["config"])
        self.peer = PEERS[spec["peer"]](config, spec["recompute"], spec["T"])
        torch.manual_seed(0)
        with random_folder(config, device) as folder:
            self.model: Model = self.peer.load(folder, device)
        self.model.train()
        self.tokens = torch.randint(config.vocab_size, (spec["B"], spec["T"]), device=device)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        if len(trained) != (ours := len(trainable_table(config))):
            raise ValueError(f"It trains {len(trained)} tensors, where gradgate trains {ours}.")
        self._updater = (Updater if config.lora else MasterUpdater)(trained)
        self.losses: list[torch.Tensor] = []

    def forward(self) -> Any:
        with torch.autocast(self.tokens.device.type, torch.bfloat16):
            return self.peer.forward(self.model, self.tokens)

    def step(self) -> None:
        self._updater.clear()
        loss = self.forward().loss
        loss.backward()
        self._updater.update()
        self.losses.append(loss.detach())

    def compile(self) -> None:
        """Take a step through a few layers, which needs every kernel and little memory.

        The first layer's input has no gradient, so that layer's type comes twice.
        """
        decoder = unwrapped(self.model).model
        layers = decoder.layers
        decoder.layers = layers[: len(self.peer.config.layer_types) + 1]
        self.step()
        decoder.layers = layers
        self._updater.clear()
        self.losses.clear()


def measure(spec: Spec, device: torch.device, wait_for_turn: Callable[[], None]) -> dict[str, Any]:
    """Time a step. All compiling comes before `wait_for_turn`, and the warm-ups after it."""
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        training = Training(spec, device)
        training.compile()
        gc.collect()
        torch.cuda.empty_cache()
        wait_for_turn()
        gc.freeze()  # as Unsloth's trainer does, so that no step collects the whole heap
        answer = time_steps(training.step, spec["steps"], device)
        gc.unfreeze()
        output = training.forward()
    training.peer.check(training.model, output)
    check_learning(training.losses, training.peer.config.vocab_size)
    variant = training.peer.variant(training.model)
    return answer | ({"variant": variant} if variant else {})
