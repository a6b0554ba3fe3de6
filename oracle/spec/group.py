"""The ranks that take a step together."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradgate.oracle.spec.arrays import Array


class Group:
    """A group of one, whose collectives have nothing to do. `gradgate.distributed` has larger ones.

    Every rank must make the same collectives in the same order. The first two are on the host, and
    the next two are queued on the device. There, `part` is this rank's share of `whole`, or a
    buffer of that size.
    """

    rank, size = 0, 1
    communicates = False
    smallest_bucket = 1 << 23  # gradient elements; each bucket interrupts the backward pass

    @staticmethod
    def planned(ranks: int) -> "Group":
        """A stand-in for the first of so many launched ranks, if any, to plan its memory."""
        group = Group()
        group.size, group.communicates = max(ranks, 1), ranks > 0
        return group

    def sum(self, array: "Array") -> "Array":
        """The sum over all ranks, with the same bits on each."""
        return array

    def gather(self, array: "Array") -> list["Array"]:
        """Every rank's array on the first rank, and none on the others."""
        return [array]

    def reduce_scatter(self, whole: Any, part: Any) -> None:
        """Make `part` the sum of all ranks' shares for this one."""

    def all_gather(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Make each `whole` the `part`s of all ranks."""

    def wait(self) -> None:
        """Wait until the device's collectives have ended, or one of them has failed."""

    def close(self) -> None: ...


ALONE = Group()
