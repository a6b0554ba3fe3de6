"""Training from Python: `train`, the `Trainer` that it iterates, and the `Run` that it returns."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from gradgate.files import trying_to
from gradgate.formats.native.metrics import Metrics, read_metrics
from gradgate.formats.native.run_folder import checkpoints_in
from gradgate.model import Model, load
from gradgate.options.wording import in_keywords
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.callbacks import Callback
from gradgate.training.config import TrainConfig
from gradgate.training.request import Request
from gradgate.training.stages import training


class Run:
    """A run's folder and what it holds. It can be given wherever a model's path can."""

    def __init__(self, request: Request) -> None:
        self.folder = request.folder.path
        self._opened, self._options = request.folder, request.options
        self._loaded: tuple[list[Path], Model] | None = None

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run(folder={self.folder!r})"

    @property
    def metrics(self) -> list[Metrics]:
        """The lines of metrics.jsonl: every step so far, with those before a resume."""
        if (self._opened.is_claimed or self._opened.continued) and not self.folder.exists():
            raise GradgateError(f"The run's folder {self.folder} has been moved or deleted.")
        return list(read_metrics(self._opened.metrics_path))

    @property
    def model(self) -> Model:
        """The newest checkpoint on the run's back end. It is loaded anew only after a save."""
        newest = checkpoints_in(self.folder)[-1:] if self.folder.is_dir() else []
        if not self._loaded or (newest and newest != self._loaded[0]):
            self._loaded, options = None, self._options  # so that the device holds only one
            self._loaded = newest, load(self, backend=options.backend, precision=options.precision)
        return self._loaded[1]


class Trainer:
    """A training run, as a context manager and an iterator of each step's metrics.

    Entering it reads the data, passes the gate and loads the model. Leaving it saves the last
    step, however early that is, and frees the device. `run` is set once it has been entered,
    except on the ranks of an MPI job after the first, which work inside `__enter__`.
    """

    def __init__(self, config: TrainConfig, callbacks: Iterable[Callback] | None = ()) -> None:
        if not isinstance(config, TrainConfig):
            raise GradgateError(f"config must be a TrainConfig, not {type(config).__name__}.")
        callbacks = () if callbacks is None else callbacks
        self._callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, self._callbacks)):
            raise GradgateError(f"callbacks must be a list of functions, not {callbacks!r}.")
        self.config = config
        self.run: Run | None = None
        self._steps: Iterator[Metrics] | None = None

    def __enter__(self) -> Self:
        if self._steps is not None:
            raise GradgateError("This Trainer is running already.")
        with trying_to("find the current folder"):
            here = Path.cwd()  # which the program may leave between two steps
        with ExitStack() as stack:
            with in_keywords(TrainConfig):
                request, steps = stack.enter_context(training(self.config, self._callbacks, here))
            self.run, self._steps = Run(request) if request else None, steps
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
        with in_keywords(TrainConfig, warnings_too=False):  # which would hold back a callback's
            return next(self._steps)


def train(*, callbacks: Iterable[Callback] | None = (), **options: Any) -> Run | None:
    """Train a model to the end, and return the run. The options are those of `TrainConfig`.

    Each callback gets each step's metrics. If one raises, or at Ctrl-C, the run is saved first,
    and `resume=True` goes on with it. Under mpirun, the ranks after the first return None.
    """
    with in_keywords(TrainConfig):
        config = TrainConfig(**options)
    with Trainer(config, callbacks) as trainer:
        for _ in trainer:
            pass
    return trainer.run
