"""A step on several ranks, which is the same on every back end."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, Protocol

from gradgate.gpu.weights.shards import Shards
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import AdamW
from gradgate.oracle.spec.engine import StepReport

Flat = Any  # an array or a device's tensor, of which only slices and `reshape` are used


class Kind(IntEnum):
    """What a rank holds a shard of: the master weights, and AdamW's two moments."""

    WEIGHT = 0
    M = 1
    V = 2


class Replica(Protocol):
    """One rank's copy of the model. On a GPU, only `loss`, `read` and `report` wait for it."""

    shards: Shards

    @property
    def grad(self) -> Flat:
        """(segments, SEGMENT), of all trainable parameters."""

    @property
    def held(self) -> Sequence[Flat]:
        """This rank's shard of each `Kind`."""

    @property
    def tallies(self) -> Flat:
        """(ranks,2): each one's share of the squared gradient norm, and of the loss."""

    @property
    def copies(self) -> Sequence[tuple[Flat, Flat]]:
        """Each bucket's weights as the passes read them, and this rank's updated part."""

    def read(self, flat: Flat) -> Array: ...

    def write(self, flat: Flat, values: Array) -> None: ...

    def begin(self, updates: int) -> None:
        """Go on from what has been written into `held`, after so many updates."""

    def loss(self, batch: Batch) -> float: ...

    def backward(
        self, batches: Sequence[Batch], weights: tuple[float, float], l2wrap: bool
    ) -> None:
        """Begin to make `grad` their gradient under these `loss_weights`, or zero without any."""

    def once_complete(self, number: int) -> AbstractContextManager[None]:
        """Go on until this bucket is complete. What is queued within runs beside the rest."""

    def measure(self, adamw: AdamW, trained: int) -> None:
        """Write this rank's row of `tallies`, after all that was queued."""

    def update(self) -> None:
        """Clip by all the `tallies` and update the shard, unless they say to skip the step."""

    def report(self) -> StepReport: ...


class Links(Protocol):
    """Two collectives. `part` is this rank's share of `whole`, or a buffer of that size."""

    def reduce_scatter(self, whole: Flat, part: Flat) -> None: ...

    def all_gather(self, pairs: Sequence[tuple[Flat, Flat]]) -> None:
        """For several of (whole, part) at once."""

    def wait(self) -> None:
        """Until the collectives have ended, or one of them has failed."""

    def close(self) -> None: ...


def queue_step(
    replica: Replica,
    links: Links,
    batches: Sequence[Batch],
    weights: tuple[float, float],
    trained: int,
    adamw: AdamW,
    l2wrap: bool,
) -> None:
    """`batches` are this rank's. `weights` and the count of `trained` targets are those of all.

    Whatever its batches are, each rank makes the same collectives in the same order.
    """
    replica.backward(batches, weights, l2wrap)
    for number, bucket in reversed(list(enumerate(replica.shards.buckets))):
        with replica.once_complete(number):
            links.reduce_scatter(replica.grad[bucket.whole], replica.grad[bucket.part])
    # Each rank adds up the same tallies in the same order, so all clip and skip alike.
    replica.measure(adamw, trained)
    links.all_gather([(replica.tallies, replica.tallies[replica.shards.rank])])
    replica.update()
    links.all_gather(replica.copies)


def held(replica: Replica, kind: Kind, name: str) -> Flat:
    """This rank's cut of a tensor's master weights, or of one of its moments."""
    return replica.held[kind].reshape(-1)[replica.shards.held(name)]


def begin(replica: Replica, links: Links, updates: int) -> None:
    """Once every rank has written its shard, all get the weights from there."""
    replica.begin(updates)
    links.all_gather(replica.copies)
