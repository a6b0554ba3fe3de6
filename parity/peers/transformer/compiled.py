"""transformers under `torch.compile`: plain, with Liger's loss, or with torchao's FP8."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import CausalLMOutput

from gradgate.oracle.spec.batch import IGNORED
from gradgate.parity.peers.checks import check_in_fp8, check_recorded
from gradgate.parity.peers.transformer.peers import Model, Peft, unwrapped

COMPILE = {"fullgraph": True, "dynamic": False}  # so that what cannot be compiled is an error


class Compiled(Peft):
    """Each block is one graph, and so is the head with the loss."""

    def load(self, folder: str, device: torch.device) -> Model:
        model = super().load(folder, device)
        self._convert(model)
        for layer in unwrapped(model).model.layers:
            layer.compile(**COMPILE)
        unwrapped(model).model.norm.compile(**COMPILE)
        return model

    def forward(self, model: Model, tokens: Tensor) -> Any:
        base = unwrapped(model)
        hidden = base.model(input_ids=tokens).last_hidden_state
        targets = functional.pad(tokens[:, 1:], (0, 1), value=IGNORED)
        return CausalLMOutput(self._loss(base.lm_head, hidden.flatten(0, 1), targets.flatten()))

    def check(self, model: Model, output: Any) -> None:
        check_recorded(output.loss, "torch._functorch")

    def _convert(self, model: Model) -> None:
        """Replace layers before they are compiled."""

    def _loss(self, head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
        return torch.compile(_cross_entropy, **COMPILE)(head, hidden, targets)


class CompiledLiger(Compiled):
    """Liger's fused loss, in chunks of thousands of tokens. Its other kernels would bar fusion."""

    def check(self, model: Model, output: Any) -> None:
        check_recorded(output.loss, "torch._functorch", "liger_kernel")

    def _loss(self, head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return liger_fused_linear_cross_entropy(hidden, head.weight, targets, chunk_mem_const=32)


class Tensorwise(Compiled):
    """torchao's FP8 training in every linear layer, the head too, but not in an adapter."""

    recipe: ClassVar = "tensorwise"

    def _convert(self, model: Model) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(self.recipe)
        convert_to_float8_training(
            model, config=config, module_filter_fn=lambda _, name: "lora_" not in name
        )
        check_in_fp8(model)


class Rowwise(Tensorwise):
    recipe = "rowwise"


def _cross_entropy(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(head(hidden).float(), targets, ignore_index=IGNORED)
