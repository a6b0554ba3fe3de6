"""Checks that a peer did the work, and by the code that makes it fast."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class SlowPathError(Exception):
    """The peer did not run as fast as it can, so its time would flatter ours."""


class WrongResultError(Exception):
    """The peer did not compute what we do, so its time means nothing."""


def check_learning(losses: Sequence[Tensor], vocab_size: int) -> None:
    """Check the losses of steps on one random batch: they start near chance or above, and fall."""
    first, last, chance = float(losses[0]), float(losses[-1]), math.log(vocab_size)
    if not (0.9 * chance < first < math.inf and 0 < last < first):
        raise WrongResultError(
            f"Its loss went from {first:.4f} to {last:.4f}, where chance is {chance:.4f}."
        )


def check_from(package: str, *functions: Any) -> None:
    for function in functions:
        if not function.__module__.startswith(package):
            raise SlowPathError(f"{function.__qualname__} ran in place of code from {package}.")


def check_in_fp8(model: nn.Module) -> None:
    """Check that torchao has replaced every linear layer but an adapter's."""
    for name, module in model.named_modules():
        is_due = isinstance(module, nn.Linear) and "lora_" not in name
        if is_due and not type(module).__module__.startswith("torchao."):
            raise SlowPathError(f"{name} was not in FP8.")


def check_recorded(result: Tensor, *packages: str) -> None:
    """Check that an autograd function of each of the `packages` went into the `result`."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    modules = {node._forward_cls.__module__ for node in seen if hasattr(node, "_forward_cls")}
    for package in packages:
        if not any(f"{module}.".startswith(f"{package}.") for module in modules):
            raise SlowPathError(f"No kernel from {package} ran.")
