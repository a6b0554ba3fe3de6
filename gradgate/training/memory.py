"""Refusing a run that the CPU's memory cannot hold, which Linux would end without a word."""

import os
from contextlib import suppress
from pathlib import Path

from oracle.spec.config import HEAD_SIZE, ModelConfig, Precision, RwkvConfig
from oracle.spec.errors import GradgateError
from oracle.spec.parameters import parameter_count, trainable_table


def check_oracle_fits(
    config: ModelConfig, precision: Precision, trained_shape: tuple[int, int] | None = None
) -> None:
    """Counts only what the oracle is sure to hold at once, so no possible run is refused."""
    floats, remedy = parameter_count(config), "a GPU or a smaller model"
    if trained_shape:
        B, T = trained_shape
        floats += 3 * sum(p.size for p in trainable_table(config).values())  # gradient, moments
        floats += B * T * _kept_per_token(config, T)
        remedy += ", --batch-size or --seq-len"
    needed, present = floats * (8 if precision == "strict" else 4), _memory()
    if present and needed > present:
        raise GradgateError(
            f"On the cpu back end this run needs over {needed / 2**30:,.1f} GiB of memory, and "
            f"there are {present / 2**30:,.1f}; use {remedy}."
        )


def _kept_per_token(config: ModelConfig, T: int) -> int:
    """For the backward pass, WKV keeps every state and attention every probability."""
    C, F = config.width, config.ffn_width
    if not isinstance(config, RwkvConfig):
        return config.layers * (config.heads * (T + 4 * config.head_size) + 3 * F + 4 * C)
    kept = (HEAD_SIZE * C if block.kind == "rwkv" else config.heads * T for block in config.blocks)
    return sum(floats + F + 10 * C for floats in kept) + 2 * config.vocab_size


def _memory() -> int | None:
    """The machine's bytes, or its container's if those are fewer. None if neither will say."""
    limits = []
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)
