"""The processes that train together: this one alone, or the ranks that a launcher started."""

import signal
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from gradgate.distributed.coordinator import Coordinator
from gradgate.distributed.ranks import MpiRanks, Ranks
from gradgate.distributed.worker import serve
from gradgate.oracle.spec.errors import GradgateError
from gradgate.signals import SIGNALLED, Interrupted
from gradgate.terminal import COULD_NOT_RUN, complaint, note


@contextmanager
def joined(launched: int, request: str) -> Iterator[Coordinator | None]:
    """Join the `launched` ranks, if there are any, which must all have the same `request`.

    The first gets a coordinator. Each other works for it until the run ends, and then gets None. An
    error on any rank ends them all, since the others would wait for it for ever.
    """
    if not launched:
        with closing(Coordinator(Ranks())) as coordinator:
            yield coordinator
        return
    ranks, interrupted = MpiRanks(launched), None
    try:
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
            coordinator.close()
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
