"""What a step on several ranks costs, as far as one GPU can measure it.

Each workload passes `train`'s gate first. It is then timed in three ways: as one process takes it,
as one rank over NCCL, and as the first of 8 and of 64 ranks with the collectives left out. The last
also notes when each bucket is complete. `scripts.scaling_tables` calculates the scaling from that.

    python -m scripts.scaling docs/figures/ranks.json [WORKLOAD ...]
"""

import gc
import json
import re
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from gradgate.backends import Backend, RunRequirements
from gradgate.distributed.coordinator import Coordinator
from gradgate.distributed.ranks import MpiRanks, Ranks
from gradgate.formats.long_array import LongArray
from gradgate.formats.weights import LazyWeights
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.engine import WEIGHT, Engine, RunShapes
from gradgate.oracle.spec.group import Group
from gradgate.parity.bench.launch_peer import WARM_UPS
from gradgate.parity.bench.timing import median_ms
from gradgate.parity.bench.workloads import QLORA
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import compare
from gradgate.parity.samples import CaseWeights
from gradgate.training.batches.corpus import Corpus
from gradgate.training.presets import PRESETS
from gradgate.training.settings import Settings

RANKS = (8, 64)

# A model, one rank's rows, their length and its micro-batches, and the steps to time.
WORKLOADS: dict[str, tuple[ModelConfig, int, int, int, int]] = {
    "rwkvx-small": (PRESETS["rwkvx-small"].config, 16, 512, 1, 200),
    "rwkv7-0.1b": (PRESETS["rwkv7-0.1b"].config, 64, 512, 1, 30),
    "rwkv7-1.5b": (PRESETS["rwkv7-1.5b"].config, 4, 4096, 1, 10),
    "rwkv7-7b": (PRESETS["rwkv7-7b"].config, 1, 4096, 4, 3),
    "qwen3-4b-qlora": (QLORA, 4, 2048, 1, 10),
    "qwen3-4b-qlora-short": (QLORA, 1, 128, 1, 100),
}
ONLY_SHARDED = ("rwkv7-7b",)


class Stopwatch(Group):
    """The first of `size` ranks. It moves nothing, but notes when each reduction could begin."""

    communicates = True

    def __init__(self, runtime: Any, size: int) -> None:
        self.size = size
        self._runtime = runtime
        self.marks: list[Any] = []

    def mark(self) -> None:
        self.marks.append(event := cupy.cuda.Event())
        cupy.cuda.runtime.eventRecord(event.ptr, self._runtime.stream)

    def reduce_scatter(self, whole: Tensor, part: Tensor) -> None:
        self.mark()


class Workload:
    def __init__(self, name: str, backend: Backend) -> None:
        self.config, B, T, micro_batches, self.steps = WORKLOADS[name]
        self.backend, self.runtime = backend, backend.runtime
        l2wrap = self.config.l2wrap
        self.settings = Settings(
            steps=99,
            batch_size=B,
            seq_len=T,
            lr=1e-4,
            accumulation_steps=micro_batches,
            l2wrap=l2wrap,
        )
        shapes = RunShapes({(B, T)}, {(B, T)}, ignores_targets=not l2wrap)
        self.needs = RunRequirements(self.config, shapes, micro_batches)
        tokens = np.random.default_rng(0).integers(self.config.vocab_size, size=1 << 24)
        self.corpus = Corpus.split(LongArray.of(tokens), 0, self.config.vocab_size, T)
        self.weights = _alike_in_every_layer(self.config)

    def beside_plain(self, coordinator: Coordinator) -> dict[str, float]:
        """The two take turns, so that the GPU's clock treats them alike."""
        gc.collect()
        s = self.settings
        budget = self.backend.checked_budget(self.needs, print)
        plain = self.backend.engine(self.config, self.weights, budget=budget)
        coordinator.load(self.needs, lambda: self.weights, print)
        losses, times, error = [], [], 0.0
        batches_at = cache(partial(self.corpus.batches_at, settings=s))
        for number in range(1, WARM_UPS + self.steps + 1):
            batches, upcoming = batches_at(number), partial(batches_at, number + 1)
            for step in (plain.step, partial(coordinator.step, upcoming=upcoming)):
                started = time.perf_counter()
                report = step(batches, s.optimizer_at(20), s.l2wrap)
                times.append(1e3 * (time.perf_counter() - started))
                losses.append(report.loss)
                assert report.applied
            if number == 1:
                error = _worst_difference(plain, coordinator)
        plain_ms, one_rank_ms = np.median(np.reshape(times, (-1, 2))[WARM_UPS:], axis=0).round(3)
        alone, one_rank = np.reshape(losses, (-1, 2))[:WARM_UPS].T
        return {
            "plain_ms": plain_ms,
            "one_rank_ms": one_rank_ms,
            "state_error": error,
            "loss_error": np.abs(one_rank / alone - 1).max(),
        }

    def first_of(self, ranks: int) -> dict[str, Any]:
        gc.collect()
        s, runtime = self.settings, self.runtime
        budget = self.backend.checked_budget(self.needs, print, watch := Stopwatch(runtime, ranks))
        engine = self.backend.engine(self.config, self.weights, watch, budget)
        assert runtime and budget and isinstance(engine, KernelEngine)
        engine.reserve()
        store, batches, times = engine.store, self.corpus.batches_at(1, s), []

        def step() -> None:
            watch.marks.clear()
            watch.mark()
            assert engine.step(batches, s.optimizer_at(20), s.l2wrap).applied
            times.append([cupy.cuda.get_elapsed_time(watch.marks[0], x) for x in watch.marks[1:]])

        ms, buckets = median_ms(step, self.steps), store.shards.buckets[::-1]
        all_rows = partial(self.corpus.batches_at, 1, replace(s, ranks=ranks))
        return {
            "ms": round(ms, 3),
            "complete_ms": [
                round(statistics.median(x), 3) for x in zip(*times[WARM_UPS:], strict=True)
            ],
            "reduced_bytes": [store.grad[bucket.whole].nbytes for bucket in buckets],
            "gathered_bytes": sum(whole.nbytes for whole, _ in store.copies),
            "batches_ms": round(median_ms(all_rows, 3), 3),
            "peak_gib": round(runtime.peak_bytes / 2**30, 3),
            "planned_gib": round(budget.total / 2**30, 3),
            "recomputed_layers": budget.recompute,
        }


def _worst_difference(plain: Engine, coordinator: Coordinator) -> float:
    """The worst error of the weights and the moments, in some twenty tensors from all depths."""
    errors, (weights, state) = [], coordinator.trained_state()
    for kind, got in {WEIGHT: weights, **state.moments}.items():
        for name in list(got)[:: len(got) // 20]:
            errors.append(compare(name, got[name], plain.read(kind, name), bounds.GATE).error)
    return max(errors)


def _alike_in_every_layer(config: ModelConfig) -> LazyWeights:
    """Random, but drawn only once for all layers."""
    weights, drawn = CaseWeights(np.random.default_rng(0), config, {}), {}

    def read(name: str) -> Any:
        if (kind := re.sub(r"\.\d+\.", ".", name)) not in drawn:
            drawn[kind] = weights[name]
        return drawn[kind]

    return LazyWeights({name: partial(read, name) for name in weights})


def measure(name: str, ranks: Ranks) -> dict[str, Any]:
    coordinator = Coordinator(ranks)
    w = Workload(name, coordinator.open("cuda", "fast", tunes=True))
    s = w.settings
    result: dict[str, Any] = {"name": name, "shape": [s.micro_batches, s.batch_size, s.seq_len]}
    result["first_of"] = {count: w.first_of(count) for count in RANKS}
    if name not in ONLY_SHARDED:
        result |= w.beside_plain(coordinator)
    coordinator.close()
    assert w.runtime
    return result | {
        "device": w.runtime.device,
        "toolchain": f"{w.runtime.toolchain}, {coordinator.group}",
    }


def main(path: Path, names: Sequence[str]) -> None:
    ranks, report = MpiRanks(launched=1), {"workloads": []}
    for name in names or WORKLOADS:
        result = measure(name, ranks)
        report |= {key: result.pop(key) for key in ("device", "toolchain")}
        report["workloads"].append(result)
        print(json.dumps(result), flush=True)
        path.write_text(json.dumps(report, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
