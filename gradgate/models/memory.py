"""Refusing a run that the CPU's memory cannot hold, which Linux would end without a word."""

import math
import os
from contextlib import suppress
from pathlib import Path

from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import (
    HEAD_SIZE,
    Attention,
    ChannelMix,
    DeltaNet,
    GatedMlp,
    TimeMix,
)
from gradgate.oracle.spec.optimizers import AdamW, Optimizer
from gradgate.oracle.spec.parameters import parameter_count, trainable_table


def check_oracle_fits(
    config: ModelConfig,
    precision: Precision,
    trained_shape: tuple[int, int] | None = None,
    optimizer: type[Optimizer] = AdamW,
) -> None:
    """Refuse a run that cannot fit. It counts only what the oracle is sure to hold at once."""
    needed = _least_floats(config, trained_shape, optimizer) * _itemsize(precision)
    present = _memory()
    if present and needed > present:
        rows = ", --batch-size or --seq-len" if trained_shape else ""
        raise GradgateError(
            f"On the cpu back end this run needs over {needed / 2**30:,.1f} GiB of memory, and "
            f"there are {present / 2**30:,.1f}; use a GPU or a smaller model{rows}."
        )


def oracle_has_room(config: ModelConfig, precision: Precision, shape: tuple[int, int]) -> bool:
    """Whether a batch fits with its temporary arrays, and leaves half of the memory to spare."""
    B, T = shape
    heads = max((x.heads for x in config.mixers(Attention)), default=0)
    passing = 4 * B * T * (config.vocab_size + heads * T)
    needed = (_least_floats(config, shape) + passing) * _itemsize(precision)
    return 2 * needed <= (_memory() or math.inf)


def _least_floats(
    config: ModelConfig, trained_shape: tuple[int, int] | None, optimizer: type[Optimizer] = AdamW
) -> int:
    floats = parameter_count(config)
    if trained_shape:
        B, T = trained_shape
        table, holders = trainable_table(config), optimizer.holders(config).values()
        floats += sum(table[name].size for names in (table, *holders) for name in names)
        floats += B * T * _kept_per_token(config, T)
    return floats


def _itemsize(precision: Precision) -> int:
    return 8 if precision == "strict" else 4


def _kept_per_token(config: ModelConfig, T: int) -> int:
    """What the oracle saves for each token: recurrent states and attention's probabilities."""
    C, F = config.width, config.ffn_width
    kept = {TimeMix: (HEAD_SIZE + 8) * C, ChannelMix: F + 2 * C}
    floats = sum(size * len(config.mixers(kind)) for kind, size in kept.items())
    floats += sum(3 * x.down.inputs + 2 * C for x in config.mixers(GatedMlp))
    floats += sum((x.key_size + 4) * x.o.inputs + 2 * C for x in config.mixers(DeltaNet))
    floats += sum(x.heads * (T + 4 * x.head_size) + 2 * C for x in config.mixers(Attention))
    return floats + (2 * config.vocab_size if config.l2wrap else 0)  # which takes every logit


def _memory() -> int | None:
    """The machine's bytes, or its container's if those are fewer. None if neither will say."""
    limits = []
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)
