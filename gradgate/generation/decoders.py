"""Lending a model's decoder, which takes long to make, to one scheduler after another."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from itertools import chain, islice

from gradgate.generation.samples import Sample
from gradgate.generation.scheduler import Scheduler
from gradgate.generation.window import Window
from gradgate.inference import IdleDecoder, LazyModel
from gradgate.options.inference import CPU_ROWS, GPU_ROWS
from gradgate.oracle.spec.decoder import Decoder
from gradgate.oracle.spec.engine import Engine
from gradgate.oracle.spec.errors import OutOfMemoryError
from gradgate.oracle.spec.sampling import Sampling


def draw(
    model: LazyModel,
    samples: Iterable[Sample],
    sampling: Sampling,
    window: Window,
    batch_size: int | None = None,
    read: Callable[[Sample], None] = lambda _: None,
    streams: bool = False,
) -> Generator[None, None, None]:
    """Draw the samples on the model's decoder, and yield after each of the `Scheduler`'s rounds.

    The model gets the decoder back at the end, unless an error may have left it in any state.
    """
    most = batch_size or (GPU_ROWS if model.backend.name == "cuda" else CPU_ROWS)
    samples = iter(samples)
    if not (first := list(islice(samples, most + 1))):
        return
    rows = min(len(first), most)
    slots = rows + (len(first) > rows or any(sample.history for sample in first))
    taken = _take(model, slots)
    decoder = taken.decoder
    rows = min(rows, decoder.slots)
    if rows == decoder.slots:
        decoder.clear(rows - 1)  # which may have been the spare
    decoder.use(sampling)
    scheduler = Scheduler(decoder, rows, window, chain(first, samples), read, streams)
    with suppress(GeneratorExit), closing(scheduler.rounds()) as rounds:
        yield from rounds
    model.idle_decoder = taken


def _take(model: LazyModel, slots: int) -> IdleDecoder:
    """Take the model's idle decoder if it is large enough, and otherwise make one."""
    if model.idle_decoder and model.idle_decoder.wanted < slots:
        model.drop_decoder()
    idle, model.idle_decoder, updates = model.idle_decoder, None, model.engine.updates
    if idle is None:
        return IdleDecoder(_largest(model.engine, slots), slots, updates)
    if idle.updates != updates:
        idle.decoder.clear(idle.decoder.slots - 1)
    return idle._replace(updates=updates)


def _largest(engine: Engine, slots: int) -> Decoder:
    """A decoder of so many slots, or of fewer if memory is short."""
    while slots:
        with suppress(OutOfMemoryError):
            return engine.decoder(slots)
        slots //= 2
    raise OutOfMemoryError(
        "The device's memory holds the model, but not what one sequence needs beside it; free "
        "some, or give --quantize nf4."
    )
