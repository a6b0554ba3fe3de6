"""Running a model without training it."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from gradgate.backends import Backend, open_backend
from gradgate.data.chat.chat import Chat, chat_for
from gradgate.formats.huggingface.hub import CONFIG
from gradgate.formats.huggingface.tokenizer_config import model_file_fields
from gradgate.formats.native.public_options import stored_options
from gradgate.formats.native.run_folder import RESOLVED, run_of
from gradgate.models import Source, read_source
from gradgate.models.memory import check_oracle_fits
from gradgate.options.inference import LoadOptions, SourceOptions
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.decoder import Decoder
from gradgate.oracle.spec.engine import Engine
from gradgate.oracle.spec.families import text_fields
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.tokenization.tokenizer import Tokenizer, tokenizer_for

DEFAULT_SEQ_LEN = 2048
PTH_SEQ_LEN = 512  # for a model whose file gives no length


class IdleDecoder(NamedTuple):
    """A decoder between two uses, with the slots that were `wanted` and the engine's `updates`."""

    decoder: Decoder
    wanted: int
    updates: int


class LazyModel:
    """A model whose back end starts, and whose frozen weights load, when they are first needed.

    `origins` are the adapter and the model as the user named them.
    """

    def __init__(
        self, source: Source, start: Callable[[], Backend], origins: Sequence[str] = ()
    ) -> None:
        self.source, self._start, self.origins = source, start, origins
        self.idle_decoder: IdleDecoder | None = None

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

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_for(self.source, None)

    @cached_property
    def chat(self) -> Chat:
        return chat_for(self.source, self.tokenizer)

    def drop_decoder(self) -> None:
        """Free the memory of any idle decoder, and of one that an error has left behind."""
        self.idle_decoder = None
        gc.collect()

    def run_option(self, name: str) -> str | None:
        """An option of text, such as `system`, that the run had from which the model comes."""
        if not (run := run_of(self.origins)):
            return None
        return Fields(stored_options(run), str(run / RESOLVED)).get(name, str)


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


def context_length(source: Source) -> int:
    """How many tokens the model was made to see at once."""
    return stated_context(source) or row_length(source)
