"""What a sequence op takes over from before its rows, and hands on."""

from typing import NamedTuple

from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.tensor import Tensor, expect_shape


class CarriedState(NamedTuple):
    """In float32, with an entry for each row. The op reads `before` and `dafter`.

    A row that starts a document ignores `before`, unless that is `learnt`: then it has one entry,
    with which every row starts.
    """

    before: Tensor | None = None
    after: Tensor | None = None
    dafter: Tensor | None = None
    dbefore: Tensor | None = None
    learnt: bool = False

    @property
    def is_open(self) -> bool:
        return bool(self.before or self.after)

    def expect_shape(self, B: int, *entry: int) -> None:
        expect_shape((1 if self.learnt else B, *entry), self.before)
        expect_shape((B, *entry), self.after, self.dafter, self.dbefore)
        expect_aligned(self.before, self.after, self.dafter, self.dbefore)


NO_CARRY = CarriedState()
