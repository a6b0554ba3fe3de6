"""The processes that train together: this one alone, or the ranks that a launcher started."""

import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from gradgate.backends import Backend, BackendName, RunRequirements, open_backend
from gradgate.distributed.ranks import Ranks
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.signals import SIGNALLED, Interrupted
from gradgate.terminal import COULD_NOT_RUN, complaint, note
from gradgate.training.learner import Solo

if TYPE_CHECKING:
    from gradgate.distributed.coordinator import Coordinator


class Alone:
    """A group of only this process. It answers as a `Coordinator` does."""

    size = 1
    signal = None

    def open(self, name: BackendName, precision: Precision, tunes: bool) -> Backend:
        self._backend = open_backend(name, precision, tunes)
        return self._backend

    def load(
        self,
        requirements: RunRequirements,
        weights: Callable[[], StoredWeights],
        say: Callable[[str], None],
    ) -> Solo:
        return Solo(self._backend.training_engine(requirements, weights, say))


if TYPE_CHECKING:
    Group = Alone | Coordinator


@contextmanager
def joined(launched: int, request: str) -> Iterator["Group | None"]:
    """Join the `launched` ranks, if there are any, which must all have the same `request`.

    The first gets the group. Each other works for it until the run ends, and then gets None. An
    error on any rank ends them all, since the others would wait for it for ever.
    """
    if not launched:
        yield Alone()
        return
    ranks, interrupted = Ranks(launched), None
    try:
        from gradgate.distributed.coordinator import Coordinator
        from gradgate.distributed.worker import serve

        if len(set(ranks.gather(request))) > 1:
            raise GradgateError(
                "The ranks differ in their flags or in gradgate's version; for separate runs, "
                "give each --gpus 1."
            )
        if ranks.rank:
            serve(ranks)
        else:
            coordinator = Coordinator(ranks)
            try:
                yield coordinator
            except Interrupted as stop:  # the run has saved, so all can leave in order
                interrupted = stop
            coordinator.dismiss()
    except KeyboardInterrupt:
        ranks.abort(SIGNALLED + signal.SIGINT)
    except BaseException as error:
        who = f"Rank {ranks.rank} on {ranks.machine}: " if ranks.rank else ""
        line = complaint(error)
        with suppress(OSError):  # nor may a broken stderr keep it from ending them
            if not line:
                traceback.print_exc()
            note(f"Error: {who}{line or repr(error)}")
        ranks.abort(COULD_NOT_RUN if line else 1)
    if interrupted:
        raise interrupted
    if ranks.rank:
        yield None
