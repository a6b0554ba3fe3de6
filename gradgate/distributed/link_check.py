"""The gate's part that only the job's own ranks can run: steps over their real links."""

import gc
import zlib
from collections.abc import Iterator

import numpy as np

from gradgate.distributed.ranks import Ranks
from gradgate.distributed.replica import Kind, Links, begin, held, queue_step
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.replica import KernelReplica
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.batch import loss_weights
from gradgate.oracle.spec.config import AdamW, ModelConfig, Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity import samples
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check, compare, largest
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.preflight import small_case_like

# Both steps start from the same weights, so no rounding is carried from one into the other. Under
# so large an eps, a gradient's last bit has no say in an update.
STEPS = (AdamW(lr=0, eps=1), AdamW(lr=0.1, eps=1, weight_decay=0.1))


def rehearse(
    ranks: Ranks, links: Links, runtime: Runtime, config: ModelConfig, precision: Precision
) -> None:
    """A small model like this one, on all ranks, against one engine that takes all batches."""
    for check in checks(ranks, links, runtime, small_case_like(config), precision):
        if not check.passed:
            raise GradgateError(
                f"A small model's steps over {links} differ from those of one process in "
                f"{check.name} ({check.error:.1e}), so nothing was trained."
            )
    gc.collect()
    runtime.peak_bytes = runtime.allocated_bytes


def checks(
    ranks: Ranks, links: Links, runtime: Runtime, case: ModelCase, precision: Precision
) -> Iterator[Check]:
    """All collectives are made before the first check is given."""
    rng, config = np.random.default_rng(0), case.config
    weights = samples.random_weights(rng, config)
    alone = KernelEngine(runtime, config, weights, precision)
    replica = KernelReplica(runtime, config, weights, precision, ranks.rank, ranks.count, fine=True)
    shards = replica.shards
    for name in shards.table:
        replica.write(held(replica, Kind.WEIGHT, name), shards.cut(name, weights[name], ranks.rank))
    begin(replica, links, updates=0)

    positions = samples.document_positions(case.B, case.T)
    for extra, adamw in enumerate(STEPS):  # in the second, one rank has two batches
        count, V = ranks.count + extra, config.vocab_size
        batches = [samples.random_batch(rng, V, positions, case.ignored) for _ in range(count)]
        own, trained = batches[ranks.rank :: ranks.count], sum(x.trained for x in batches)
        queue_step(replica, links, own, loss_weights(batches, False), trained, adamw, False)
        links.wait()
        got, wanted = replica.report(), alone.step(batches, adamw)

    copies = [(replica.read(whole), replica.read(part)) for whole, part in replica.copies]
    arrived = [np.array_equal(np.split(x, ranks.count)[ranks.rank], part) for x, part in copies]
    digests = ranks.exchange([zlib.crc32(whole.tobytes()) for whole, _ in copies])
    is_same = all(arrived) and digests.count(digests[0]) == ranks.count
    yield Check("the ranks' copies of the weights", float(not is_same), bounds.GATE)
    for name in ("loss", "grad_norm"):
        ours, theirs = (np.array(getattr(report, name)) for report in (got, wanted))
        yield compare(name, ours, theirs, bounds.GATE)

    updated, means = alone.weights(), alone.optimizer_state().m
    for name in shards.table:
        weight, mean = (shards.cut(name, x[name], ranks.rank) for x in (updated, means))
        if weight.size:
            own_weight = replica.read(held(replica, Kind.WEIGHT, name))
            own_mean = replica.read(held(replica, Kind.M, name))
            yield compare(f"{name}'s gradient", own_mean, mean, bounds.GATE, largest(means[name]))
            yield compare(name, own_weight, weight, bounds.ADAMW, max(1, largest(updated[name])))
