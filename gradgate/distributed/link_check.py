"""Checks a job's collectives before training, with a few steps of a small model on all ranks."""

import gc
import zlib
from collections.abc import Iterator
from copy import copy
from dataclasses import asdict

import numpy as np

from gradgate.distributed.ranks import Ranks
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.batch import Totals
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.engine import WEIGHT
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.group import Group
from gradgate.oracle.spec.optimizers import AdamW, Muon, Optimizer
from gradgate.parity import samples
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check, compare, largest
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.cases.update import check_update
from gradgate.parity.gate.preflight import small_case_like

# Both steps start from the same weights, so no rounding is carried from one into the other. Under
# so large an eps, a gradient's last bit hardly changes an update.
STEPS = (AdamW(lr=0, eps=1), AdamW(lr=0.1, eps=1, weight_decay=0.1))


def check_links(
    ranks: Ranks,
    group: Group,
    runtime: Runtime,
    config: ModelConfig,
    precision: Precision,
    optimizer: type[Optimizer] = AdamW,
) -> None:
    """Raise unless a small model's steps on all ranks match those of a single engine."""
    for check in checks(ranks, group, runtime, small_case_like(config, optimizer), precision):
        if not check.passed:
            raise GradgateError(
                f"A small model's steps over {group} differ from those of one process in "
                f"{check.name} ({check.error:.1e}), so nothing was trained."
            )
    gc.collect()
    runtime.peak_bytes = runtime.allocated_bytes


def checks(
    ranks: Ranks, group: Group, runtime: Runtime, case: ModelCase, precision: Precision
) -> Iterator[Check]:
    """Yield the comparisons. All collectives come before the first, so a rank may stop early."""
    rng, config, group = np.random.default_rng(0), case.config, copy(group)
    group.smallest_bucket = 1  # so that a small model has as many buckets as a large one
    muons = _muon_checks(ranks, group, runtime, case, precision) if case.optimizer is Muon else []
    weights = samples.random_weights(rng, config)
    alone = KernelEngine(runtime, config, weights, precision)
    joined = KernelEngine(runtime, config, weights, precision, group=group)

    positions = samples.document_positions(case.B, case.T)
    for extra, adamw in enumerate(STEPS):  # in the second, one rank has two batches
        count, V = ranks.count + extra, config.vocab_size
        batches = [samples.random_batch(rng, V, positions, case.ignored) for _ in range(count)]
        got = joined.step(batches[ranks.rank :: ranks.count], adamw, totals=Totals.of(batches))
        wanted = alone.step(batches, adamw)

    store, download = joined.store, runtime.download
    copies = [(download(whole), download(part)) for whole, part in store.copies]
    arrived = [np.array_equal(np.split(x, ranks.count)[ranks.rank], part) for x, part in copies]
    digests = ranks.exchange([zlib.crc32(whole.tobytes()) for whole, _ in copies])
    is_same = all(arrived) and digests.count(digests[0]) == ranks.count
    yield Check("the ranks' copies of the weights", float(not is_same), bounds.GATE)
    for name in ("loss", "grad_norm"):
        ours, theirs = (np.array(getattr(report, name)) for report in (got, wanted))
        yield compare(name, ours, theirs, bounds.GATE)

    for name in store.table:
        weight, mean = (alone.read(kind, name) for kind in (WEIGHT, "m"))
        if (own := store.shards.cut(name, weight)).size:
            own_mean, got_mean = store.shards.cut(name, mean), download(store.held("m", name))
            yield compare(f"{name}'s gradient", got_mean, own_mean, bounds.GATE, largest(mean))
            got_weight = download(store.held(WEIGHT, name))
            yield compare(name, got_weight, own, bounds.ADAMW, max(1, largest(weight)))
    yield from muons


def _muon_checks(
    ranks: Ranks, group: Group, runtime: Runtime, case: ModelCase, precision: Precision
) -> list[Check]:
    """Hold the ranks' step of Muon to the oracle's, on the gradients of a single engine.

    Two engines cannot be compared closely, since Newton-Schulz amplifies a sum's last bit.
    """
    rng, config = np.random.default_rng(0), case.config
    weights, state = samples.random_weights(rng, config), samples.random_moments(rng, config)
    alone = KernelEngine(runtime, config, weights, precision)
    joined = KernelEngine(runtime, config, weights, precision, optimizer=Muon, group=group)
    joined.restore(weights, state)

    positions, muon = (
        samples.document_positions(case.B, case.T),
        Muon(**asdict(bounds.ADAMW_SETTINGS)),
    )
    V = config.vocab_size
    batches = [samples.random_batch(rng, V, positions, case.ignored) for _ in range(ranks.count)]
    joined.step([batches[ranks.rank]], muon, totals=Totals.of(batches))
    alone.step(batches, AdamW(lr=0))
    updated = joined.weights()
    if ranks.rank:
        return []
    found = check_update(config, precision, weights, state, alone.store.grads(), muon, updated)
    return found.get(kinds.MUON, [])
