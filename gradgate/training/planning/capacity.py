"""Whether a device's memory has room for rows of some length, with some to spare."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gradgate.backends import Backend
from gradgate.models.memory import oracle_has_room
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.engine import RunShapes
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.group import Group
from gradgate.oracle.spec.lora import Lora

USED_SHARE = 0.95  # of a GPU's memory. The rest is for workspaces, which only timing would tell.

Shape = tuple[int, int]


@dataclass(frozen=True)
class Capacity:
    """The memory of one device, or of each of `ranks`. The back end starts at first use."""

    backend: Callable[[], Backend]
    memory_limit: float | None = None  # GiB
    ranks: int = 0

    def trains(self, config: ModelConfig, trained: Shape, scored: Shape | None = None) -> bool:
        """Whether batches of these shapes fit, if need be with every layer recomputed."""
        backend = self.backend()
        if not (runtime := backend.runtime):
            return all(
                oracle_has_room(config, backend.precision, s) for s in (trained, scored) if s
            )
        from gradgate.gpu.budget import best_fit
        from gradgate.gpu.runtimes.dry import DryRuntime

        shapes = RunShapes({trained}, {scored} if scored else set())
        dry = DryRuntime(runtime, workspaces=False)
        try:
            fit = best_fit(dry, config, backend.precision, shapes, True, Group.planned(self.ranks))
        except GradgateError:  # the rows are beyond a kernel's limits
            return False
        allowed = (self.memory_limit or math.inf) * 2**30
        return fit._replace(
            free=USED_SHARE * runtime.free_bytes(), allowed=USED_SHARE * allowed
        ).fits

    def scores(self, config: ModelConfig, shape: Shape) -> bool:
        """Whether such batches can be scored. That is judged by a run that trains very little."""
        if not (config.lora or config.has_state):
            config = replace(config, lora=Lora(rank=1, targets=("down",)))
        return self.trains(config, (1, 64), shape)
