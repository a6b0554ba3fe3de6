"""Builds a training step on random tokens, and times it."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from gradgate.oracle.spec.families import TRANSFORMERS
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.parity.peers.lora.base_model import random_folder
from gradgate.parity.peers.lora.peers import PEERS, Model
from gradgate.parity.peers.pytorch.timing import FASTEST_FIRST, Spec, Updater, time_steps


class Training:
    """A peer's training step: a float32 adapter under autocast, as in transformers' `Trainer`."""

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
        self._updater = Updater(trained)

    def forward(self) -> Any:
        with torch.autocast(self.tokens.device.type, torch.bfloat16):
            options = self.peer.forward_options
            return self.model(input_ids=self.tokens, labels=self.tokens, **options)

    def step(self) -> None:
        self._updater.clear()
        self.forward().loss.backward()
        self._updater.update()

    def compile(self) -> None:
        """Take a step through a few layers, which needs every kernel and little memory.

        The first layer's input has no gradient, so that layer's type comes twice.
        """
        decoder = self.model.get_base_model().model
        layers = decoder.layers
        decoder.layers = layers[: len(self.peer.config.layer_types) + 1]
        self.step()
        decoder.layers = layers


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
    if not output.loss.isfinite():
        return {"error": "Its loss was not finite."}
    variant = training.peer.variant(training.model)
    return answer | ({"variant": variant} if variant else {})
