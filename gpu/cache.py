"""What the blocks see of a decoder while they record one of its passes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.carried_state import CarriedState
from gradgate.gpu.ops.slots import Places, fill_padding, gather_states, scatter_states
from gradgate.gpu.tensor import FLOAT32, Tensor

# The rows' first tokens, later ones, or the one token from which the next is drawn.
Stage = Literal["first", "later", "step"]
SHUT = -1e4  # a gate's input that leaves a state as it is


@dataclass(frozen=True)
class Cache:
    """The `tensors` that the blocks asked for, by name, and the page `tables`, by window.

    `length` chooses LongRoPE's factors for all rows. In a step, each row's position does.
    """

    stage: Stage
    places: Places
    tensors: Mapping[str, Tensor]
    tables: Mapping[int, Tensor]
    length: int | None = None

    def carried(self, p: Program, name: str) -> CarriedState:
        """The rows' states as a training kernel takes them. `keep` must follow it."""
        states, slots = self.tensors[name], self.places.slots
        before = gather_states(p, states, slots) if self.stage == "later" else None
        return CarriedState(before, p.empty(slots.shape[0], *states.shape[1:], dtype=FLOAT32))

    def keep(self, p: Program, name: str, carried: CarriedState) -> None:
        assert carried.after
        scatter_states(p, carried.after, self.places.slots, self.tensors[name])

    def fill_padding(self, p: Program, x: Tensor, value: float) -> None:
        fill_padding(p, x, self.places.slots, value)
