"""Running a model without training it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from gradgate.backends import Backend, open_backend
from gradgate.formats.huggingface.hub import CONFIG
from gradgate.formats.huggingface.tokenizer_config import model_file_fields
from gradgate.models import Source, read_source
from gradgate.models.memory import check_oracle_fits
from gradgate.options.inference import LoadOptions, SourceOptions
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.engine import Engine
from gradgate.oracle.spec.families import text_fields
from gradgate.oracle.spec.parameters import trainable_table

DEFAULT_SEQ_LEN = 2048
PTH_SEQ_LEN = 512  # for a model whose file gives no length


class LazyModel:
    """A model whose back end starts, and whose frozen weights load, when they are first needed.

    `origins` are the adapter and the model as the user named them.
    """

    def __init__(
        self, source: Source, start: Callable[[], Backend], origins: Sequence[str] = ()
    ) -> None:
        self.source, self._start, self.origins = source, start, origins

    @classmethod
    def of(cls, options: LoadOptions) -> Self:
        start = partial(open_backend, options.backend, options.precision)
        return cls(source_of(options), start, options.origins)

    @cached_property
    def backend(self) -> Backend:
        return self._start()

    @cached_property
    def engine(self) -> Engine:
        return frozen_engine(self.source, self.backend)


def source_of(options: SourceOptions) -> Source:
    """Read the model that the options name."""
    others = {n: v for n, v in vars(options).items() if n not in ("model", "backend", "precision")}
    return read_source(options.model, **others)


def frozen_engine(source: Source, backend: Backend) -> Engine:
    """Load a model with nothing trainable, so that it needs no master weights or moments.

    fp8 rounds only the base of an adapter or a state, as in training, and never trained weights.
    """
    config = replace(source.config, frozen=True)
    if backend.precision == "fp8" and config.linears[0].weight in trainable_table(source.config):
        backend = replace(backend, precision="fast")
    if backend.name == "cpu":
        check_oracle_fits(config, backend.precision)
    return backend.engine(config, source.weights)


def losses_of(engine: Engine, batches: Iterable[Batch]) -> Iterator[tuple[float, int]]:
    """Each batch's mean loss, and its number of trained targets."""
    return ((engine.loss(batch), batch.trained) for batch in batches)


@np.errstate(all="ignore")  # the result says so if anything overflowed
def mean_loss(losses: Iterable[tuple[float, int]]) -> float | None:
    """Cross-entropy per trained target, or None if there is none."""
    total, targets = 0.0, 0
    for loss, trained in losses:
        total += loss * trained
        targets += trained
    return total / targets if targets else None


def row_length(source: Source) -> int:
    """The default length of a row of plain text.

    Tuning on short rows does not make a published model forget long ones.
    """
    if source.is_published:
        return min(stated_context(source) or DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN)
    return source.seq_len or PTH_SEQ_LEN


def stated_context(source: Source) -> int | None:
    """The most tokens that the model's config.json allows in a row, if it says."""
    fields = text_fields(model_file_fields(source.model_files, CONFIG))
    stated = fields.get("max_position_embeddings", int, 0)
    return stated if stated > 0 else None


def default_window(source: Source) -> int:
    """How many tokens generation sees: for a `.pth` all, as in RWKV's own tools."""
    from_a_pth = not source.is_published and source.dtype is not None
    return sys.maxsize if from_a_pth else context_length(source)


def context_length(source: Source) -> int:
    """How many tokens the model was made to see at once."""
    return stated_context(source) or row_length(source)
