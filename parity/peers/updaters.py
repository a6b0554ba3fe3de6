"""The peers' optimiser: clipping and fused AdamW."""

import torch
from torch import Tensor

from gradgate.oracle.spec.optimizers import AdamW

ADAMW = AdamW(lr=1e-5)


class Updater:
    """Updates float32 weights."""

    def __init__(self, weights: list[Tensor]) -> None:
        settings = ADAMW.lr, (ADAMW.beta1, ADAMW.beta2), ADAMW.eps, ADAMW.weight_decay
        self._optimizer = torch.optim.AdamW(weights, *settings, fused=True)
        self._weights = weights

    def clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self._weights, ADAMW.max_grad_norm)
        self._optimizer.step()


class MasterUpdater(Updater):
    """Updates bfloat16 weights through float32 copies, as ours are updated."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._masters = {weight: weight.detach().float() for weight in weights}
        super().__init__(list(self._masters.values()))
        self._weights = weights

    def update(self) -> None:
        with torch.no_grad():
            weights = [weight for weight in self._weights if weight.grad is not None]
            masters = [self._masters[weight] for weight in weights]
            torch.nn.utils.clip_grad_norm_(weights, ADAMW.max_grad_norm)
            for master in masters:
                master.grad = torch.empty_like(master)
            torch._foreach_copy_([x.grad for x in masters], [x.grad for x in weights])
            self._optimizer.step()
            self._optimizer.zero_grad()  # so that the next step's activations have the memory
            torch._foreach_copy_(weights, masters)
