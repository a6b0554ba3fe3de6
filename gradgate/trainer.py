"""Training from Python: `train`, the `Trainer` that it iterates, and the `Run` that it returns."""

import os
import shlex
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

from threadpoolctl import threadpool_limits

from gradgate.backends import Backend
from gradgate.distributed.coordinator import Coordinator
from gradgate.distributed.job import joined
from gradgate.distributed.launch import launched_ranks, launcher_of
from gradgate.formats.native.metrics import read_metrics
from gradgate.formats.native.run_folder import METRICS, RunFolder, dated_folder
from gradgate.formats.native.tensorboard import check_tensorboard
from gradgate.model import Model, load
from gradgate.oracle.spec.errors import GradgateError
from gradgate.signals import Interrupted, StopRequest
from gradgate.terminal import say
from gradgate.training import callbacks as builtin
from gradgate.training.callbacks import Callback
from gradgate.training.config import TrainConfig
from gradgate.training.config_file import with_files
from gradgate.training.loop import Loop, Metrics
from gradgate.training.planning.capacity import Capacity
from gradgate.training.presets import DEFAULT_PRESET
from gradgate.training.rows import RowFiles
from gradgate.training.saving.curve import Curve
from gradgate.training.saving.disk_space import check_disk_space
from gradgate.training.saving.identity import identity_of, warn_of_another_machine
from gradgate.training.saving.origin import as_begun, plan_in
from gradgate.training.saving.resolved import resolved_config
from gradgate.training.saving.saves import Saves
from gradgate.training.summary import show_plan, show_results, show_start
from gradgate.version import __version__

_open_folders: dict[RunFolder, Path] = {}  # of this process's trainers, with their real paths


@dataclass(frozen=True)
class Run:
    """A run's folder and what it holds. It can be given wherever a model's path can."""

    folder: Path
    _config: TrainConfig = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def metrics(self) -> list[Metrics]:
        """The lines of metrics.jsonl: every step so far, with those before a resume."""
        return list(read_metrics(self.folder / METRICS))

    @cached_property
    def model(self) -> Model:
        """The newest checkpoint on the run's back end, loaded when it is first asked for."""
        return load(self.folder, backend=self._config.backend, precision=self._config.precision)


class Trainer:
    """A training run, as a context manager and an iterator of each step's metrics.

    Entering it reads the data, passes the gate and loads the model. Leaving it saves the last
    step, however early that is, and frees the device. `run` is set once it has been entered,
    except on the ranks of an MPI job after the first, which work inside `__enter__`.
    """

    def __init__(self, config: TrainConfig, callbacks: Iterable[Callback] = ()) -> None:
        if not isinstance(config, TrainConfig):
            raise GradgateError(f"config must be a TrainConfig, not {type(config).__name__}.")
        self._callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, self._callbacks)):
            raise GradgateError(f"callbacks must be a list of functions, not {callbacks!r}.")
        self.config = config
        self.run: Run | None = None
        self._steps: Iterator[Metrics] | None = None

    def __enter__(self) -> Self:
        if self._steps is not None:
            raise GradgateError("This Trainer is running already.")
        launched = launched_ranks(self.config.gpus)
        with ExitStack() as stack:
            group = stack.enter_context(joined(launched, f"{__version__} {self.config}"))
            self._steps = self._start(self.config, group, launched, stack) if group else iter(())
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._steps = None
        self._cleanup.__exit__(*exception)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Metrics:
        if self._steps is None:
            raise GradgateError("Enter a Trainer first: with gradgate.Trainer(config) as trainer.")
        return next(self._steps)

    def _start(
        self, given: TrainConfig, group: Coordinator, launched: int, stack: ExitStack
    ) -> Iterator[Metrics]:
        """Prepare the run, and return its steps. `stack` gets all that must be undone."""
        config = _for_ranks(given, launched)
        if config.tensorboard:
            check_tensorboard()
        if _is_tiny(config) and "OPENBLAS_NUM_THREADS" not in os.environ:
            stack.enter_context(threadpool_limits(1, "blas"))
        path = config.out or stack.enter_context(dated_folder(Path("runs")))
        folder = stack.enter_context(_opened(path, config.resume))
        rows = stack.enter_context(closing(RowFiles()))
        data = {name: rows.paths_of(name, getattr(config, name)) for name in ("data", "eval_data")}
        config = TrainConfig(**vars(config) | {name: data[name] or None for name in data})
        config = as_begun(config, folder, group.size)
        self.run = Run(path.absolute(), config)

        start = cache(
            partial(group.open, config.backend, config.precision, not config.deterministic)
        )
        with rows.naming_rows():
            plan = plan_in(folder, config, Capacity(start, config.memory_limit, launched))
        saves = Saves(folder, plan, config.keep)
        if folder.continued:
            saves.go_back(identity_of(plan, config.precision))
        if saves.progress.step >= plan.settings.steps:
            _finish_again(config, saves)
            return iter(())

        backend = start()
        check_disk_space(folder, plan, config.keep, saves.progress.step, backend)
        show_plan(plan, backend, group, launched)
        show_start(saves, config.resume)
        loop = Loop(plan, backend, saves, group)
        if saves.latest:
            warn_of_another_machine(saves.progress.identity, loop.identity)
        toml = resolved_config(config, plan, backend.name, rows.names)
        claim = partial(saves.claim, loop.identity, toml, rows.names)
        steps = self._take_steps(config, loop, claim, backend, group, launched)
        return stack.enter_context(closing(steps))

    def _take_steps(
        self,
        config: TrainConfig,
        loop: Loop,
        claim: Callable[[], None],
        backend: Backend,
        group: Coordinator,
        launched: int,
    ) -> Generator[Metrics, None, None]:
        saves, steps = loop.saves, loop.settings.steps
        # Ctrl-C may have ended whatever reads the output, and mpirun kills all if it cannot write.
        stop, left_early = StopRequest(quiet=bool(launched)), False
        with ExitStack() as stack:
            callbacks = [stack.enter_context(builtin.loss_curve(saves.folder))]
            stack.enter_context(stop)
            if config.tensorboard:
                callbacks.append(stack.enter_context(builtin.tensorboard(saves.folder)))
            display = builtin.progress_display(saves, steps, config.log_every)
            callbacks += [stack.enter_context(display), *self._callbacks]
            taken = loop.run(claim, stopping=lambda: stop.signal or group.signal)
            for metrics in stack.enter_context(closing(taken)):
                for callback in callbacks:
                    callback(metrics)
                try:
                    yield metrics
                except GeneratorExit:
                    left_early = True
                    break

        if backend.runtime and backend.name == "cuda":
            say(f"Peak   {backend.runtime.peak_bytes / 2**30:.3f} GiB allocated on the GPU")
        if saves.progress.step >= steps:
            saves.rotate()
            show_results(saves)
        elif saves.latest:
            again = shlex.join(["gradgate", "train", "--resume", "--out", str(saves.folder.path)])
            if launched and not config.gpus:
                again = f"{launcher_of(launched)} {again}"
            say(f"Stopped and saved after step {saves.progress.step}. To go on: {again}")
            if (number := stop.signal or group.signal) and not left_early:
                raise Interrupted(number)


def train(*, callbacks: Iterable[Callback] = (), **options: Any) -> Run | None:
    """Train a model to the end, and return the run. The options are those of `TrainConfig`.

    Each callback gets each step's metrics. If one raises, or at Ctrl-C, the run is saved first,
    and `resume=True` goes on with it. Under mpirun, the ranks after the first return None.
    """
    with Trainer(TrainConfig(**options), callbacks) as trainer:
        for _ in trainer:
            pass
    return trainer.run


def _for_ranks(given: TrainConfig, launched: int) -> TrainConfig:
    """Complete a config from its files, and hold its `gpus` to the ranks that really run."""
    if launched and given.gpus not in (None, launched):
        raise GradgateError(f"--gpus is {given.gpus}, but {launched} ranks were started.")
    config = with_files(given)
    if not launched and (gpus := config.gpus or 1) > 1:
        raise GradgateError(
            f"gpus={gpus} takes a process for each GPU; run gradgate train --gpus {gpus}, or start "
            f"this program with mpirun -n {gpus}."
        )
    # The launcher comes before a file.
    return replace(config, gpus=None) if launched and config.gpus != launched else config


@contextmanager
def _opened(path: Path, resume: bool) -> Iterator[RunFolder]:
    """Open a run's folder. Its lock keeps out other processes, but not this one's trainers."""
    real = Path(os.path.realpath(path))
    for other, place in list(_open_folders.items()):
        if place == real and (other.continued or other.is_claimed):
            raise GradgateError(f"Another Trainer is training in {path}.")
    with RunFolder(path, resume) as folder:
        _open_folders[folder] = real
        try:
            yield folder
        finally:
            del _open_folders[folder]


def _is_tiny(config: TrainConfig) -> bool:
    """Whether the model's matmuls are so small that threads would only wait for each other."""
    is_tiny = (config.preset or DEFAULT_PRESET).endswith("-tiny")
    return is_tiny and config.model is None and config.tokenizer is None


def _finish_again(config: TrainConfig, saves: Saves) -> None:
    """Do what follows a run's last step, which a kill may have cut short."""
    say(f"The run in {saves.folder.path} has already finished, at step {saves.progress.step}.")
    saves.rotate()
    if config.tensorboard:
        builtin.events_so_far(saves.folder).close()
    Curve(saves.folder.path).finish()
    show_results(saves)
