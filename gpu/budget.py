"""How much memory a training run needs, and how many layers it must recompute to fit."""

import math
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from gradgate.gpu.blocks.head import BUCKETS, bucket_size, slice_height
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.placement import Scratch
from gradgate.gpu.graph.programs import FEWEST_KEPT, GRAPH_BYTES_PER_LAUNCH
from gradgate.gpu.jobs import Goal, Job
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.runtimes.dry import DryRuntime, no_weights
from gradgate.gpu.sampler import staging_bytes
from gradgate.gpu.segments import longest_job, segment_starts
from gradgate.gpu.tensor import INT32
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.engine import RunShapes
from gradgate.oracle.spec.errors import OutOfMemoryError
from gradgate.oracle.spec.group import ALONE, Group
from gradgate.oracle.spec.optimizers import AdamW, Optimizer

DRIVER_BYTES = 256 << 20  # for the kernels' code, and the driver's rounding of allocations
NCCL_BYTES = 1 << 30  # an allowance for its buffers, which grow with the links that it finds
WORKSPACE_BYTES = 32 << 20  # cuBLASLt may want them for a smaller job alone
GRAPHS_PER_SHAPE = 2  # of the overestimated size: about one real graph for each head bucket
INTEGERS_PER_TOKEN = 5 * BUCKETS * 4  # up to five inputs for each head bucket and kind of job


class Budget(NamedTuple):
    """A run's memory in bytes, with `recompute` `layers` recomputed. `total` omits graphs."""

    recompute: int
    layers: int
    scratch: int
    total: int
    graph: int
    weights: int
    optimiser: int  # gradients and moments
    driver: int = DRIVER_BYTES

    def __str__(self) -> str:
        return f"{in_gib(self.total)}, with {self.recompute} of {self.layers} layers recomputed"


class Fit(NamedTuple):
    """A budget, beside the device's `free` bytes and those that the runtime's limit `allowed`."""

    budget: Budget
    free: float
    allowed: float

    @property
    def needed(self) -> int:
        """The free bytes that the run needs, with the least that the driver can do with."""
        return self.budget.total + FEWEST_KEPT * self.budget.graph + self.budget.driver

    @property
    def fits(self) -> bool:
        return self.needed <= self.free and self.budget.total <= self.allowed

    @property
    def lack(self) -> str:
        """A sentence that says why it does not fit."""
        start = "Even with every layer recomputed, this run needs"
        if self.needed <= self.free:
            return f"{start} {in_gib(self.budget.total)}, more than --memory-limit"
        there = in_gib(self.free, math.floor)
        return f"{start} {in_gib(self.needed)} of the GPU, which has {there} free"


def plan_memory(
    runtime: Runtime,
    config: ModelConfig,
    precision: Precision,
    shapes: RunShapes,
    recompute: bool = False,
    group: Group = ALONE,
    optimizer: type[Optimizer] = AdamW,
) -> Budget:
    """`best_fit`'s budget, or an error if that does not fit."""
    fit = best_fit(runtime, config, precision, shapes, recompute, group, optimizer)
    if not fit.fits:
        either = "raise that, or " if fit.needed <= fit.free else ""
        raise OutOfMemoryError(f"{fit.lack}; {either}use {_remedy(config, fit.budget)}.")
    return fit.budget


def best_fit(
    runtime: Runtime,
    config: ModelConfig,
    precision: Precision,
    shapes: RunShapes,
    recompute: bool = False,
    group: Group = ALONE,
    optimizer: type[Optimizer] = AdamW,
) -> Fit:
    """The fewest recomputed layers, or all, within the runtime's limit and its free memory.

    Room for all the run's graphs comes before kept layers, since a capture outlasts a step.
    It is the memory of this rank of the `group`.
    """
    budget = _budgets(runtime, config, precision, shapes, group, optimizer)
    layers = config.layer_count
    fewest = layers if recompute else 0
    budget(fewest)  # first, as the matmuls' algorithms take device memory when they load
    allowed, free = runtime.limit - runtime.allocated_bytes, runtime.free_bytes()
    graphs = max(GRAPHS_PER_SHAPE * len(_job_shapes(config, shapes)), FEWEST_KEPT)

    def excess(count: int) -> float:
        room = free - budget(count).driver - graphs * budget(count).graph
        return budget(count).total - min(allowed, room)

    return Fit(budget(_first_without(excess, fewest, layers)), free, allowed)


def _budgets(
    runtime: Runtime,
    config: ModelConfig,
    precision: Precision,
    shapes: RunShapes,
    group: Group,
    optimizer: type[Optimizer],
) -> Callable[[int], Budget]:
    """The budget for each count of recomputed layers, from dry runs of the largest jobs."""
    dry = DryRuntime(runtime)
    engine = KernelEngine(
        dry, config, no_weights(config), precision, optimizer=optimizer, group=group
    )
    scratch, driver = Scratch(dry), DRIVER_BYTES + NCCL_BYTES * (group.size > 1)
    weights = dry.allocated_bytes
    engine.reserve()
    optimiser = dry.allocated_bytes - weights
    for B, T in (*shapes.trained, *shapes.scored):
        if (segments := len(segment_starts(config, T))) > 1:
            engine.carrier(B).reserve(segments)
    resident, loading = dry.allocated_bytes, dry.peak_bytes
    tokens = sum(map(math.prod, _job_shapes(config, shapes)))
    integers = tokens * INTEGERS_PER_TOKEN * INT32.itemsize
    scoring, workspace = 0, WORKSPACE_BYTES if runtime.name == "cuda" else 0
    if shapes.scored:
        job = _largest_job(config, shapes.scored, "loss", picks=True)
        scoring = scratch.bytes_for(engine.record(job).program)

    @cache
    def budget(count: int) -> Budget:
        engine.recompute = count
        job = _largest_job(config, shapes.trained, "update", shapes.ignores_targets)
        program = engine.record(job).program
        nbytes = max(scratch.bytes_for(program), scoring) + workspace
        held = resident + integers + nbytes
        total = max(held + staging_bytes(held), loading)  # which audits need
        graph = GRAPH_BYTES_PER_LAUNCH * len(program.launches)
        return Budget(count, config.layer_count, nbytes, total, graph, weights, optimiser, driver)

    return budget


def _job_shapes(config: ModelConfig, shapes: RunShapes) -> list[tuple[int, int]]:
    """The shapes that need their own graphs. A first, a middle and a last segment differ."""
    found = []
    for batches in (shapes.trained, shapes.scored):
        places = set()
        for B, T in batches:
            starts = segment_starts(config, T)
            kinds = (*starts[:2], starts[-1])
            places |= {
                (B, min(starts.step, T - start), start > 0, starts.step < T) for start in kinds
            }
        found += [(B, T) for B, T, *_ in places]
    return found


def _largest_job(
    config: ModelConfig, shapes: Collection[tuple[int, int]], goal: Goal, picks: bool
) -> Job:
    """The job that needs the most scratch. Its head may pick fewer rows, in taller slices."""
    job, V = longest_job(config, max(shapes, key=math.prod), goal), config.vocab_size
    most = math.prod(job.shape)
    counts = set(map(math.prod, _job_shapes(config, RunShapes(set(shapes)))))
    if picks:
        counts |= {n for rows in counts for n in range(bucket_size(rows), rows, bucket_size(rows))}

    def head_size(rows: int) -> int:
        """A slice of the logits, and the picked rows with their gradient."""
        return slice_height(rows, V) * V + rows * config.width * (1 if rows == most else 2)

    return job._replace(picked=max(sorted(counts), key=head_size) % most)


def _first_without(excess: Callable[[int], float], low: int, high: int) -> int:
    """Find the least count with no excess, or else `high`, by linear interpolation."""
    if excess(low) <= 0:
        return low
    while high - low > 1 and excess(high) <= 0:
        share = excess(low) / (excess(low) - excess(high))
        guess = min(low + math.ceil(share * (high - low)), high - 1)
        low, high = (low, guess) if excess(guess) <= 0 else (guess, high)
    return high


def in_gib(nbytes: float, rounded: Callable[[float], int] = math.ceil) -> str:
    """Format bytes with three digits or more, rounded up so that they will do as a limit."""
    gib = max(nbytes, 1) / 2**30
    places = max(2 - math.floor(math.log10(gib)), 2)
    return f"{rounded(gib * 10**places) / 10**places:.{places}f} GiB"


def _remedy(config: ModelConfig, budget: Budget) -> str:
    resident = budget.total - budget.scratch
    model = "a smaller model" if config.quantize else "--quantize nf4 or a smaller model"
    segments = config.takes_segments
    rows = "--batch-size, --seq-len or --segment" if segments else "--batch-size or --seq-len"
    return (
        f"a lower {rows} (activations take {in_gib(budget.scratch)}), or "
        f"{model} (weights and optimiser take {in_gib(resident)})"
    )
