"""Refusing a run that the CPU's memory cannot hold, which Linux would end without a word."""

import os
from contextlib import suppress
from pathlib import Path

from gradgate.training.settings import Settings
from oracle.spec.config import HEAD_SIZE, Precision, RwkvConfig
from oracle.spec.errors import GradgateError
from oracle.spec.parameters import parameter_count


def check_oracle_fits(config: RwkvConfig, settings: Settings, precision: Precision) -> None:
    """Counts only what the oracle is sure to hold at once, so no possible run is refused."""
    per_token = 2 * config.vocab_size  # the logits and their gradient
    for block in config.blocks:
        # For its backward pass, WKV keeps every state and attention every probability.
        kept = HEAD_SIZE * config.width if block.kind == "rwkv" else config.heads * settings.seq_len
        per_token += kept + config.ffn_width + 10 * config.width
    parameters = parameter_count(config)
    floats = 4 * parameters + settings.batch_size * settings.seq_len * per_token
    needed, present = floats * (8 if precision == "strict" else 4), _memory()
    if present and needed > present:
        raise GradgateError(
            f"On the cpu back end this run needs over {needed / 2**30:,.1f} GiB of memory, and "
            f"there are {present / 2**30:,.1f}; use a smaller model, --batch-size or --seq-len."
        )


def _memory() -> int | None:
    """The machine's bytes, or its container's if those are fewer. None if neither will say."""
    limits = []
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)
