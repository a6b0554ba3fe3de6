"""The `cuda` and `emulated` back ends: the kernels as an engine, on one rank or on several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

from gradgate.gpu.decoding.decoder import KernelDecoder
from gradgate.gpu.graph.placement import Scratch
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import Inspector
from gradgate.gpu.jobs import Goal
from gradgate.gpu.ops.adamw import adamw_measure
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.passes import Passes
from gradgate.gpu.tensor import FLOAT32
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.batch import Batch, Totals
from gradgate.oracle.spec.engine import WEIGHT, StepReport
from gradgate.oracle.spec.optimizers import Optimizer, OptimizerState


class KernelEngine(Passes):
    """Takes steps: backward, reduce-scatter, gradient norm, update of the shard, all-gather.

    A single process replays all of that as one graph. With several ranks, the graph is cut
    at each collective, as NCCL could only be captured if all ranks replayed the same graph, and
    ranks differ in their rows' lengths. The backward pass is then one graph for each bucket. An
    event in a single graph does not do: whatever waits for it queues behind most of that graph.
    """

    # It runs the next step's last micro-batch and its update in the graphs' place.
    auditor: Inspector | None = None

    def step(
        self,
        batches: Sequence[Batch],
        optimizer: Optimizer,
        l2wrap: bool = False,
        totals: Totals | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> StepReport:
        self._expect_own(optimizer)
        runtime, totals = self.runtime, totals or Totals.of(batches)
        runtime.upload(self._loss_scales, totals.loss_scales(l2wrap))
        self._optimizer.prepare(optimizer, totals.trained if self.store.table else 0)

        def take(index: int, goal: Goal) -> None:
            self._take(batches[index], goal, l2wrap, accumulate=index > 0)

        for index in range(len(batches) - 1):
            take(index, "gradients")
        with self._audited():
            if batches:
                take(len(batches) - 1, "update")
            else:
                runtime.clear(self.store.grad)
                runtime.clear(self._loss)
            if self.group.communicates or not batches:
                self._reduce_and_update(is_idle=not batches)
        meanwhile()
        self.group.wait()
        _, loss, grad_norm, applied = runtime.download(self._report).tolist()
        return StepReport(loss, grad_norm, bool(applied))

    def reserve(self) -> None:
        """Allocate the gradients and the moments now, rather than in the first step."""
        _ = self.store.slices, self.group.communicates and self._graphs

    def read(self, kind: str, name: str) -> Array:
        own = self.runtime.download(self.store.held(kind, name))
        cuts = self.group.gather(own)
        return self.store.shards.joined(name, cuts) if cuts else own

    @property
    def updates(self) -> int:
        return int(self.runtime.download(self._optimizer.updates)[0])

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        for kind, tensors in {WEIGHT: weights, **state.moments}.items():
            self.store.write(kind, tensors)
        self.runtime.upload(self._optimizer.updates, [state.updates])

    def frozen_weights(self) -> dict[str, Array]:
        return self._frozen.read()

    def decoder(self, slots: int) -> KernelDecoder:
        return KernelDecoder(self._scope, self.store, self.config, slots, self.inspector)

    @contextmanager
    def _audited(self) -> Iterator[None]:
        inspector = self.inspector
        self.inspector, self.auditor = self.auditor or inspector, None
        try:
            yield
        finally:
            self.inspector = inspector

    def _reduce_and_update(self, is_idle: bool) -> None:
        """Finish a step after its first backward stage: reduce each bucket, update and gather."""
        group, grad = self.group, self.store.grad
        for stage, bucket in enumerate(reversed(self.store.shards.buckets)):
            if stage and not is_idle and not self.inspector:  # which has run all stages
                self._programs.go_on(stage)
            with self.runtime.side_stream():
                group.reduce_scatter(grad[bucket.whole], grad[bucket.part])
        self.runtime.join_side_stream()
        measure, update, *rest = (
            partial(self.inspector, p) if self.inspector else replay for p, replay in self._graphs
        )
        measure()
        group.all_gather([(self._rank_sums, self._rank_sums[group.rank])])
        update()
        if exchanged := self._optimizer.exchanged:
            group.all_gather(exchanged)
        for finish in rest:
            finish()
        group.all_gather(self.store.copies)

    def _record_step_end(self, p: Program) -> None:
        if self.group.communicates:
            p.awaited = [self.store.grad[x.whole] for x in reversed(self.store.shards.buckets)]
        else:
            self._record_measure(p)
            self._record_update(p)

    def _record_measure(self, p: Program) -> None:
        """Record the sum of squares of this rank's shard of the gradients."""
        slices, total = self.store.slices, self._rank_sums[self.group.rank][:1]
        squares = p.empty(len(slices), 1, dtype=FLOAT32) if slices[1:] else total.reshape(1, 1)
        for index, own in enumerate(slices):
            adamw_measure(p, own.grad, out=squares[index])
        if slices[1:]:
            reduce_partials(p, squares, total, accumulate=False)

    def _record_update(self, p: Program) -> None:
        """Record the update. All ranks sum the same partials in order, so clip and skip alike."""
        report = self._report
        if self.group.size > 1:
            reduce_partials(p, self._rank_sums, report[:2], accumulate=False)
        self._optimizer.record(p, report[:1], report[1:2], report[2:])

    def _record_rest(self, p: Program) -> None:
        if self._optimizer.exchanged:
            self._optimizer.record_rest(p, self._report[2:])

    @cached_property
    def _graphs(self) -> list[tuple[Program, Callable[[], None]]]:
        """The graphs of the gradient norm, the update and any rest of it, with their programs.

        Those keep the temporaries alive.
        """
        graphs = []
        for record in (self._record_measure, self._record_update, self._record_rest):
            p = Program(self.runtime, self.precision)
            p.phase = "update"
            record(p)
            if p.calls:
                Scratch(self.runtime, rest_calls=0).place(p)
                self.runtime.load(p.variants)
                graphs.append((p, self.runtime.capture(p.launches)))
        return graphs
