"""The state that a sequence op carries from one segment of a row to the next."""

from typing import NamedTuple

from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.tensor import Tensor, expect_shape


class CarriedState(NamedTuple):
    """The states around each row and their gradients, in float32. `before` and `dafter` are inputs.

    A row that starts a document ignores `before`, unless that is `learnt`: a trained initial state,
    with one entry that all rows share.
    """

    before: Tensor | None = None
    after: Tensor | None = None
    dafter: Tensor | None = None
    dbefore: Tensor | None = None
    learnt: bool = False

    @property
    def in_use(self) -> bool:
        return bool(self.before or self.after)

    def expect_shape(self, B: int, *entry: int) -> None:
        expect_shape((1 if self.learnt else B, *entry), self.before)
        expect_shape((B, *entry), self.after, self.dafter, self.dbefore)
        expect_aligned(self.before, self.after, self.dafter, self.dbefore)


NO_CARRY = CarriedState()
