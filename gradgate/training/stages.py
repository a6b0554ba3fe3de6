"""A run's three stages: its options are resolved, then planned, and then carried out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from gradgate.distributed.job import joined
from gradgate.distributed.launch import launched_ranks
from gradgate.formats.native.metrics import Metrics
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.callbacks import Callback
from gradgate.training.config import TrainConfig
from gradgate.training.config_file import with_files
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.origin import plan_for
from gradgate.training.request import Request, resolved
from gradgate.training.running import running
from gradgate.version import __version__


@contextmanager
def training(
    config: TrainConfig, callbacks: Sequence[Callback] = (), here: Path = Path()
) -> Iterator[tuple[Request | None, Iterator[Metrics]]]:
    """Start a run -> its request, and an iterator that takes its steps. Leaving it saves.

    The ranks after the first work until the run ends, and then get None and no steps.
    """
    launched = launched_ranks(config.gpus)
    with joined(launched, f"{__version__} {config}") as group:
        if not group:
            yield None, iter(())
            return
        if launched and config.gpus not in (None, launched):
            raise GradgateError(f"--gpus is {config.gpus}, but {launched} ranks were started.")
        with resolved(with_files(config), launched, here) as request:
            options = request.options
            start = partial(group.open, options.backend, options.precision)
            backend = cache(partial(start, not options.deterministic))
            plan = plan_for(request, Capacity(backend, options.memory_limit, launched))
            with running(plan, request, backend, group, callbacks) as steps:
                yield request, steps
