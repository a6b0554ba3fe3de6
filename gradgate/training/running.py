"""The last stage of a run: carrying out its plan, with its saves, callbacks and signals."""

import os
import shlex
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext

from threadpoolctl import threadpool_limits

from gradgate.backends import Backend
from gradgate.distributed.coordinator import Coordinator
from gradgate.distributed.launch import launcher_of
from gradgate.formats.native.checks import Stretch, write_stretch
from gradgate.formats.native.metrics import Metrics
from gradgate.signals import Interrupted, StopRequest
from gradgate.terminal import say
from gradgate.training.callbacks import Callback, loss_curve, progress_display
from gradgate.training.config import TrainConfig
from gradgate.training.identity import warn_of_another_machine
from gradgate.training.loop import Loop
from gradgate.training.planning.plan import Plan
from gradgate.training.presets import DEFAULT_PRESET
from gradgate.training.request import Request
from gradgate.training.sampling import Samples
from gradgate.training.saving.curve import Curve
from gradgate.training.saving.disk_space import check_disk_space
from gradgate.training.saving.run_toml import run_toml
from gradgate.training.saving.saves import Saves
from gradgate.training.summary import show_plan, show_results, show_start
from gradgate.training.trackers import trackings
from gradgate.version import __version__


@contextmanager
def running(
    plan: Plan,
    request: Request,
    start: Callable[[], Backend],
    group: Coordinator,
    callbacks: Sequence[Callback],
) -> Iterator[Iterator[Metrics]]:
    """Load the model as it was last saved, and give the steps that are left."""
    options, folder, launched = request.options, request.folder, request.launched
    saves = Saves(folder, plan, options.keep)
    if folder.continued:
        saves.go_back(plan.identity(options.precision))
    if saves.progress.step >= plan.settings.steps:  # a kill may have cut its last work short
        say(f"The run in {folder.path} has already finished, at step {saves.progress.step}.")
        saves.rotate()
        for tracking in trackings(options, folder.path):
            with tracking:
                tracking.catch_up()
        Curve(folder.path).finish()
        show_results(saves)
        yield iter(())
        return

    backend = start()
    samples = Samples(plan, options, backend) if options.sample_prompts else None
    check_disk_space(folder, plan, options.keep, saves.progress.step, backend)
    show_plan(plan, backend, group, launched)
    show_start(saves, options.resume)
    with _blas_threads(options):
        loop = Loop(plan, backend, saves, group, options.audit_every)
        if saves.latest:
            warn_of_another_machine(saves.progress.identity, loop.identity)
        toml = run_toml(request, plan, backend.name)

        def claim() -> None:
            saves.claim(loop.identity, toml, request.rows.names)
            write_stretch(folder.path, _stretch(saves, backend))

        with closing(_steps(loop, claim, request, backend, group, samples, callbacks)) as steps:
            yield steps


def _steps(
    loop: Loop,
    claim: Callable[[], None],
    request: Request,
    backend: Backend,
    group: Coordinator,
    samples: Samples | None,
    callbacks: Sequence[Callback],
) -> Generator[Metrics, None, None]:
    """Take the steps until they are done, a signal comes, or the caller closes the generator."""
    options, launched = request.options, request.launched
    saves, steps = loop.saves, loop.settings.steps
    # Ctrl-C may have ended whatever reads the output, and mpirun kills all if it cannot write.
    stop, left_early = StopRequest(quiet=bool(launched)), False

    def stopping() -> int | None:
        return stop.signal or group.signal

    with ExitStack() as stack:
        own = [stack.enter_context(loss_curve(saves.folder))]
        stack.enter_context(stop)
        own += map(stack.enter_context, trackings(options, saves.folder.path))
        own.append(stack.enter_context(progress_display(saves, steps, options.log_every)))
        if samples:
            own.append(samples.printer(group.engine, stopping))
        taken = loop.run(claim, stopping)
        for metrics in stack.enter_context(closing(taken)):
            for callback in (*own, *callbacks):
                callback(metrics)
            try:
                yield metrics
            except GeneratorExit:
                left_early = True
                break

    if loop.audits:
        say(f"Audits {loop.audits.summary()}")
    if backend.runtime and backend.name == "cuda":
        say(f"Peak   {backend.runtime.peak_bytes / 2**30:.3f} GiB allocated on the GPU")
    if saves.progress.step >= steps:
        saves.rotate()
        show_results(saves)
    elif saves.latest:
        again = shlex.join(["gradgate", "train", "--resume", "--out", str(saves.folder.path)])
        if launched and not options.gpus:
            again = f"{launcher_of(launched)} {again}"
        say(f"Stopped and saved after step {saves.progress.step}. To go on: {again}")
        if (number := stopping()) and not left_early:
            raise Interrupted(number)


def _stretch(saves: Saves, backend: Backend) -> Stretch:
    """The record of steps that have begun, which on a GPU they do only once the gate has passed."""
    gpu = backend.runtime.device if backend.runtime and backend.name == "cuda" else None
    steps = saves.progress.step + 1, saves.settings.steps
    return Stretch(*steps, __version__, backend.name, gpu, gated=gpu is not None)


def _blas_threads(options: TrainConfig) -> AbstractContextManager[object]:
    """Use one thread for a tiny preset, in whose matmuls threads only wait for each other."""
    is_tiny = (options.preset or DEFAULT_PRESET).endswith("-tiny")
    is_changed = options.model or options.tokenizer or options.width
    if is_tiny and not is_changed and "OPENBLAS_NUM_THREADS" not in os.environ:
        return threadpool_limits(1, "blas")
    return nullcontext()
