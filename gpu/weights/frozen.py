"""The weights that are not trained: resident once, in the type that the kernels read."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import cast

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import Inspector, run_once
from gradgate.gpu.ops import nf4_matmul
from gradgate.gpu.ops.pad import pad
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, real_dtype
from gradgate.gpu.weights.fp8 import Fp8Matrices, fp8_groups
from gradgate.gpu.weights.layout import Layout, Runs
from gradgate.gpu.weights.quantized import QuantizedMatrices
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.parameters import parameter_table, token_rows, trained_tokens


class FrozenStore:
    """Frozen matrices as `real`, NF4 or FP8, and vectors as float32. The host holds a few."""

    def __init__(
        self,
        runtime: Runtime,
        config: ModelConfig,
        weights: StoredWeights,
        precision: Precision,
        runs: Runs,
        inspector: Inspector | None,
    ) -> None:
        self._runtime = runtime
        self._table = {n: p for n, p in parameter_table(config).items() if not p.trainable}
        self._quantized = QuantizedMatrices(
            runtime, [p for p in self._table.values() if p.quantized], runs
        )
        groups = fp8_groups(config, self._table) if precision == "fp8" else []
        self.fp8 = Fp8Matrices(runtime, self._table, groups)
        self._homes: dict[str, tuple[Layout, Tensor]] = {}
        plain = [
            p for p in self._table.values() if not p.quantized and p.name not in self.fp8.groups
        ]
        for is_matrix, dtype in ((False, FLOAT32), (True, real_dtype(precision))):
            shapes = {p.name: p.shape for p in plain if p.is_matrix == is_matrix}
            layout = Layout(shapes, runs, config.head)
            self._homes |= dict.fromkeys(layout.shapes, (layout, layout.zeros(runtime, dtype)))

        self._tokens = tokens = trained_tokens(config)
        self._replaced: dict[str, Array] = {}  # the rows that an adapter's own will overwrite
        double = config.quantize == "nf4-double"
        stored = _read_ahead(weights, [*dict.fromkeys([*self.fp8.groups, *self._table])])
        for group in groups:
            dense = [cast(Array, weight) for _, weight in islice(stored, len(group))]
            run_once(self.fp8.encoding(group, dense), inspector)
            del dense
        for name, weight in stored:
            if isinstance(weight, Nf4):
                self._quantized.upload(name, weight)
            elif self._table[name].quantized:
                run_once(self._quantized.encoding(name, weight, double), inspector)
            else:
                runtime.upload(self._view(name), weight)
                if name in token_rows(config):
                    self._replaced[name] = weight[tokens].astype(real_dtype(precision))
            del weight  # before the next is read

        self.token_selector: Tensor | None = None  # see gpu/blocks/token_rows.py
        if tokens:
            layout, flat = self._homes[config.head]
            padded = layout.joined(flat, [config.head]).shape[0], 8 * ceil_div(len(tokens), 8)
            selector = np.zeros(padded, real_dtype(precision))
            selector[tokens, range(len(tokens))] = 1
            self.token_selector = runtime.tensor(selector, real_dtype(precision))

    def joined(self, p: Program, names: Sequence[str]) -> Tensor:
        """Contiguous parameters as one tensor. If any is quantised, it is a decoded temporary."""
        if all(name in self._homes for name in names):
            layout, flat = self._homes[names[0]]
            return layout.joined(flat, names)
        if set(names) <= set(self.fp8.groups.get(names[0], ())):
            return self.fp8.decoded(p, names)
        shapes = [self._table[name].shape for name in names]
        whole, top = p.empty(sum(rows for rows, _ in shapes), shapes[0][1]), 0
        for name, (rows, _) in zip(names, shapes, strict=True):
            if self.is_quantized(name):
                self._quantized.decode(p, name, whole[top : top + rows])
            else:
                pad(p, self.joined(p, [name]), whole[top : top + rows], top=0, left=0, scale=1)
            top += rows
        return whole

    def is_quantized(self, name: str) -> bool:
        return name in self._table and self._table[name].quantized

    def packed(self, p: Program, names: Sequence[str]) -> nf4_matmul.Nf4Matrix:
        return self._quantized.joined(p, names)

    def read(self) -> dict[str, Array]:
        """Download all frozen weights, in float32."""
        tensors = {name: self._read(name) for name in self._table}
        for name, rows in self._replaced.items():
            tensors[name][self._tokens] = rows
        return tensors

    def _read(self, name: str) -> Array:
        if name in self._homes:
            return self._runtime.download(self._view(name)).astype(np.float32, copy=False)
        p = Program(self._runtime, "strict")
        decoded = self.joined(p, [name])
        run_once(p)
        return self._runtime.download(decoded)

    def _view(self, name: str) -> Tensor:
        layout, flat = self._homes[name]
        return layout.view(flat, name)


def _read_ahead(weights: StoredWeights, names: Sequence[str]) -> Iterator[tuple[str, Array | Nf4]]:
    """Yield the weights. Each is read while the one before it goes to the device."""
    with ThreadPoolExecutor(1) as reader:
        reading = [reader.submit(weights.__getitem__, name) for name in names[:1]]
        for index, name in enumerate(names, 1):
            reading += [reader.submit(weights.__getitem__, x) for x in names[index : index + 1]]
            yield name, reading.pop(0).result()
