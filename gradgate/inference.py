"""Running a model without training it."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gradgate.backends import Backend
from gradgate.formats.huggingface.hub import CONFIG
from gradgate.formats.huggingface.tokenizer_config import companion_fields
from gradgate.models import Source
from gradgate.models.memory import check_oracle_fits
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import RwkvConfig
from gradgate.oracle.spec.engine import Engine
from gradgate.training.presets import fine_tuning


def frozen_engine(source: Source, backend: Backend) -> Engine:
    """The weights then need neither master copies nor moments."""
    config = replace(source.config, frozen=True)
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
    """For plain text. Tuning on short rows does not make a published model forget long ones."""
    if source.seq_len and not source.is_published:
        return source.seq_len
    usual = fine_tuning(source.config).seq_len
    return min(stated_context(source) or usual, usual)


def stated_context(source: Source) -> int | None:
    """The most tokens that the model's config.json allows in a row, if it says."""
    stated = companion_fields(source.companions, CONFIG).get("max_position_embeddings", int, 0)
    return stated if stated > 0 else None


def default_window(source: Source) -> int:
    """How many tokens generation sees: for a `.pth` all, as in RWKV's own tools."""
    from_a_pth = isinstance(source.config, RwkvConfig) and source.dtype is not None
    return sys.maxsize if from_a_pth else context_length(source)


def context_length(source: Source) -> int:
    """How many tokens the model was made to see at once."""
    return stated_context(source) or row_length(source)
