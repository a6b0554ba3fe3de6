"""Every op in a short program of its own, at any size and with almost nothing on the host.

The programs are the `examples` of the subjects in parity/ops, and a few more below.
"""

from functools import partial
from importlib import import_module

import numpy as np
import pytest

from gradgate.gpu.graph.program import Program, flatten
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.attention import Heads
from gradgate.gpu.ops.cached_attention import cache_append
from gradgate.gpu.ops.gated_wkv import Projections, gated_wkv_forward
from gradgate.gpu.ops.spans import N
from gradgate.gpu.ops.wkv import WkvInputs, wkv_forward
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.parity.compare.metric import compare_all
from gradgate.parity.gate.variants import can_run_hopper, forced
from gradgate.parity.ops import REFERENCES, SUBJECTS
from gradgate.parity.spec.subject import LastRow, Maker, Uploads


class LazyUploads(Uploads):
    """Takes the tensors of an `OpProgram`."""

    def __init__(self, program, inputs):
        super().__init__(program.p, {"positions": program.positions} | inputs)
        self._program = program

    def indices(self, name, limit=None, least=0):
        return self._upload(name, INT32)

    def positions(self):
        return self.indices("positions")

    def _upload(self, name, dtype):
        return self._program.tensor(self._inputs[name], dtype) if name in self._inputs else None


def _examples(subject, p, uploads, make, C):
    for x in subject.examples(make, C):
        subject.record(p, uploads(x), x)


def _growing_cache(p, uploads, make, C):
    up = uploads({"qkv": make.rows(3 * C), "cache": make.rows(2 * C), "at": make.last_tokens})
    cache_append(p, up.real("qkv"), up.indices("at").reshape(1, -1), up.real("cache"), Heads())


def _wkv_state(p, uploads, make, C):
    (x,) = SUBJECTS["wkv"].examples(make, C)
    up = uploads(x | {"state": make.fixed(1, C // N, N, N).view(LastRow)})
    inputs = WkvInputs(*map(up.real, WkvInputs._fields))
    wkv_forward(p, inputs, up.positions(), 16, up.float32("state"))


def _gated_wkv_inference(p, uploads, make, C):
    up = uploads(*SUBJECTS["gated-wkv"].examples(make, C))
    x = Projections(*map(up.real, Projections._fields))
    gated_wkv_forward(p, x, up.float32("vectors"), up.positions(), up.span(), training=False)


# Each program's function, and whether it takes Hopper's kernels.
RECORDERS = {name: (partial(_examples, x), x.hopper == "only") for name, x in SUBJECTS.items()}
del RECORDERS["sample"]  # whose results have no row for each token; test_sampler.py has its limits
RECORDERS |= {
    f"hopper-{name}": (RECORDERS[name][0], True)
    for name, x in SUBJECTS.items()
    if x.hopper == "also"
}
RECORDERS |= {
    "growing-cache": (_growing_cache, False),
    "wkv-state": (_wkv_state, False),
    "gated-wkv-inference": (_gated_wkv_inference, False),
}


class OpProgram:
    """B rows of T tokens and C channels. The last row is the same for any B; the others are zero.

    Inputs that grow with B have no memory until `run`. A program on Hopper's kernels skips the test
    where they do not run.
    """

    def __init__(self, name, runtime, precision, B, T, C):
        record, self._hopper = RECORDERS[name]
        if self._hopper and not can_run_hopper(runtime, precision):
            pytest.skip("needs Hopper's kernels")
        self.p, self._B, self._tensors = Program(runtime, precision), B, {}
        self.positions = np.arange(T)[None].view(LastRow)
        with self.variants():
            record(self.p, partial(LazyUploads, self), Maker(B, T), C)

    def variants(self):
        """Within this, ops take the same kernels as this program's."""
        return forced(self.p.runtime, self._hopper, self.p.runtime.processors)

    def tensor(self, array, dtype):
        """The same tensor each time for the same array."""
        key = id(array), dtype
        if key not in self._tensors:
            if isinstance(array, LastRow):
                tensor = self.p.empty(self._B * len(array), *array.shape[1:], dtype=dtype)
            else:
                tensor = self.p.runtime.tensor(array, dtype)
            self._tensors[key] = tensor, array
        return self._tensors[key][0]

    @property
    def nbytes(self):
        buffers = {x.buffer for launch in self.p.launches for x, _ in launch.accesses()}
        return sum(buffer.nbytes for buffer in buffers)

    def run(self, inspector):
        runtime = self.p.runtime
        for tensor, array in self._tensors.values():
            if isinstance(array, LastRow):
                tensor.buffer.memory = runtime.zeros(tensor.shape, tensor.dtype).buffer.memory
                runtime.upload(tensor[-len(array) :], np.asarray(array))
        run_once(self.p, inspector)

    def written(self):
        """The results and arguments that the ops write, by "call: op.name"."""
        targets = {x for launch in self.p.launches for x, writes in launch.accesses() if writes}
        return {
            f"{index}: {call.name}.{name}": x
            for index, call in enumerate(self.p.calls)
            for name, x in (flatten(call.arguments) | call.results).items()
            if isinstance(x, Tensor) and x in targets
        }


def run_poisoned(program):
    """An inspector that checks nothing, but fills each temporary with NaN before it is written."""
    for call in program.calls:
        for buffer in call.fresh:
            program.runtime.poison(buffer)
        for launch in call.launches:
            program.runtime.run(launch)


def failed(checks):
    assert checks
    return [check for check in checks if not check.passed]


def assert_close(got, expected, bound):
    failures = failed(compare_all(got, expected, bound))
    assert not failures, failures


def record_again(p, call, changes):
    """The same op on the same arguments, but for those in `changes`."""

    def changed(name, x):
        return x._make(map(changed, x._fields, x)) if isinstance(x, tuple) else changes.get(name, x)

    file = REFERENCES[call.name].function.__module__.rpartition(".")[2]
    launcher = getattr(import_module(f"gradgate.gpu.ops.{file}"), call.name)
    launcher(p, **{name: changed(name, x) for name, x in call.arguments.items()})
