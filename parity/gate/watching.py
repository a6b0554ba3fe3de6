"""Runs one call of a program, and takes snapshots of what it read and wrote."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradgate.gpu.graph.program import Call, flatten, tensors_in
from gradgate.gpu.sampler import Sampler
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.fp8 import BLOCK
from gradgate.parity.compare.sampling import Choice, HeadLayout, Sample
from gradgate.parity.gate.locations import Location
from gradgate.parity.gate.snapshot import CODES, Snapshot
from gradgate.parity.ops import REFERENCES
from gradgate.parity.spec.fp8 import decoded_with_slack
from gradgate.parity.spec.reference import TOKEN_REFERENCES


class Watched:
    """A call whose tensors are sampled among these `kinds` of entries, as `Sample` names them."""

    def __init__(
        self, sampler: Sampler, call: Call, location: Location, kinds: str = "", seed: int = 0
    ) -> None:
        self._sampler, self.call, self._location, self._has_run = sampler, call, location, False
        self.arguments = arguments = flatten(call.arguments)
        by_token = TOKEN_REFERENCES.get(call.name) if "t" in kinds else None
        self.reference = reference = by_token or REFERENCES[call.name]
        self.read = {name: arguments[name] for name in reference.parameters if name in arguments}
        unplaced = [name for name, x in tensors_in(self.read).items() if not x.buffer.memory]
        self.read |= dict.fromkeys(unplaced, True)  # results that are written only in FP8
        targets = [x for launch in call.launches for x, writes in launch.accesses() if writes]
        named = {name: x for name, x in arguments.items() if name != "add"} | call.results
        self.written: dict[str, Tensor] = {
            name: x
            for name, x in named.items()
            if isinstance(x, Tensor) and x in targets and name not in reference.internal
        }
        self.written = {n: x for n, x in self.written.items() if not self._is_scales(n)}
        self.sums = self.written.keys() & reference.sums
        axes = reference.axes(arguments) if callable(reference.axes) else reference.axes
        self._labels = {n: axes.get(n, axes.get("*", "")).split() for n in self.read | self.written}
        for name in filter(self._is_coded, self.written):
            self._labels[name] = axes.get(name.removesuffix(CODES), axes.get("*", "")).split()
        batch = arguments["positions"].shape[0] if "positions" in arguments else 1
        heads = {name: arguments[name] for name in ("N", "group") if name in arguments}
        self.sample = Sample(HeadLayout(batch, **heads), kinds, seed)
        self.outliers = False

    @property
    def summed_bytes(self) -> int:
        """What must be downloaded to check the sums over all tokens."""
        sample, tensors = self._all_rows, tensors_in(self.read)
        return sum(
            x.dtype.itemsize * math.prod(self._shape(sample, n, x)) for n, x in tensors.items()
        )

    def include_outliers(self) -> None:
        """Adds each tensor's largest and smallest value to the sample, and documents' first tokens.

        A call that overwrites an input has yet to run, so only its inputs' values count. Rows of
        the batch and heads are costly, so three values choose them: the largest and the smallest of
        all inputs, and the result that is furthest from zero.
        """
        read = tensors_in(self.read)
        if not any(x.overlaps(y) for x in read.values() for y in self.written.values()):
            self._run()
        found = [
            (score, side if name in read else "result", self._choices_for(name, x, index))
            for name, x in (read | (self.written if self._has_run else {})).items()
            if self._has_outliers(name, x)
            for side, (score, index) in enumerate(self._sampler.extremes(x))
        ]
        notable, taken = defaultdict[Choice, set[int]](set), set[object]()
        for _, side, choices in sorted(found, key=lambda own: -own[0]):
            for (kind, count), index in choices:
                if kind in "St":
                    notable[kind, count] |= {index, count - 1}
                elif (kind, count, side) not in taken:
                    notable[kind, count].add(index)
                    taken.add((kind, count, side))
        self._note(notable)
        for choice, firsts in self._first_tokens():
            notable[choice] |= {*firsts.tolist(), choice[1] - 1}
        self._note(notable)
        self.outliers = True

    def snapshots(self, with_sums: bool = True) -> list[Snapshot]:
        """Runs the call. Sums over all tokens get a second snapshot, if the sample lacks any."""
        views = [(self.sample, set(self.written))]
        whole, tensors = self._all_rows, tensors_in(self.read).items()
        if self.sums and any(
            self._shape(whole, *x) != self._shape(self.sample, *x) for x in tensors
        ):
            views = [(self.sample, self.written.keys() - self.sums), (whole, self.sums)]
            views = [(sample, names) for sample, names in views[: 1 + with_sums] if names]
        inputs = [self._fetch(sample, self.read) | self._tokens(sample) for sample, _ in views]
        self._run()
        return [
            self._snapshot(own, sample, names)
            for own, (sample, names) in zip(inputs, views, strict=True)
        ]

    def _snapshot(self, inputs: dict[str, Any], sample: Sample, names: set[str]) -> Snapshot:
        written = self._fetch(sample, {n: x for n, x in self.written.items() if n in names})
        slack = {}
        for name in filter(self._is_coded, written):
            written[name], slack[name] = self._decoded(sample, name, written[name])
        left_out = frozenset(self.written.keys() - names)
        place = self._labels, sample, self._location
        return Snapshot(self.reference, inputs, written, *place, left_out, self.outliers, slack)

    def _is_coded(self, name: str) -> bool:
        """Whether it is the FP8 of a result that the reference knows only by its values."""
        return name.endswith(CODES) and self.call.results[name] in self.call.codes

    def _is_scales(self, name: str) -> bool:
        return self.written[name] in self.call.codes.values()

    def _decoded(self, sample: Sample, name: str, codes: Array) -> tuple[Array, Array]:
        tensor = self.written[name]
        rows, columns = sample.indices(tensor.shape, self._labels[name])
        blocks, places = np.unique(columns // BLOCK, return_inverse=True)
        scales = self._sampler.take(self.call.codes[tensor], [blocks, rows])[places].T
        return decoded_with_slack(codes, scales, is_whole=columns.size == tensor.shape[1])

    @property
    def _all_rows(self) -> Sample:
        return replace(self.sample, kinds="H" * ("H" in self.sample.kinds))

    def _run(self) -> None:
        if not self._has_run:
            self.call.run(self._sampler.runtime)
        self._has_run = True

    def _fetch(self, sample: Sample, values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(values) | {
            name: self._sampler.take(x, sample.indices(x.shape, self._labels[name]))
            for name, x in tensors_in(values).items()
        }

    def _tokens(self, sample: Sample) -> dict[str, Array]:
        if "picked" not in self.reference.parameters:
            return {}
        return {"picked": sample.pick("t", self.arguments["positions"].shape[1])}

    def _shape(self, sample: Sample, name: str, x: Tensor) -> tuple[int, ...]:
        return tuple(map(len, sample.indices(x.shape, self._labels[name])))

    def _has_outliers(self, name: str, x: Tensor) -> bool:
        """Whether it is sampled, and holds values and not indices or a statistic of each head."""
        is_sampled = self._shape(self.sample, name, x) != x.shape
        return is_sampled and x.dtype in (BFLOAT16, FLOAT32) and "H1" not in self._labels[name]

    def _note(self, notable: Mapping[Choice, set[int]]) -> None:
        self.sample = replace(self.sample, notable={k: sorted(x) for k, x in notable.items()})

    def _choices_for(self, name: str, x: Tensor, index: int) -> list[tuple[Choice, int]]:
        axes = zip(self._labels[name], x.shape, np.unravel_index(index, x.shape), strict=True)
        each = (self.sample.choices_for(label, length, int(i)) for label, length, i in axes)
        return [choice for choices in each for choice in choices.items()]

    def _first_tokens(self) -> Iterable[tuple[Choice, Array]]:
        """Where documents begin: among the call's rows, and in the sampled rows of the batch."""
        rows, tokens = self._location.rows, self._location.tokens
        if rows and tokens:
            positions = tokens.positions
            begins = (positions[rows["batch"], rows["token"]] == 0) & (rows["token"] >= 0)
            yield ("S", begins.size), np.flatnonzero(begins)
            sampled = positions[self.sample.pick("B", len(positions))]
            yield ("t", positions.shape[1]), np.nonzero(sampled == 0)[1]
