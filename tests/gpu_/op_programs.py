"""Every op in a short program of its own, at any size and with almost nothing on the host.

The programs are the `examples` of the subjects in parity/ops, and a few more below.
"""

from functools import partial
from importlib import import_module

import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.gated_wkv import Projections, gated_wkv_forward
from gradgate.gpu.ops.spans import N
from gradgate.gpu.ops.wkv import WkvInputs, wkv_forward
from gradgate.parity.compare.metric import compare_all
from gradgate.parity.gate.variants import can_run_hopper, forced
from gradgate.parity.ops import REFERENCES, SUBJECTS
from gradgate.parity.spec.examples import ExampleProgram
from gradgate.parity.spec.subject import LastRow, Maker


def _examples(subject, p, uploads, make, C):
    for x in subject.examples(make, C):
        subject.record(p, uploads(x), x)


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
    "wkv-state": (_wkv_state, False),
    "gated-wkv-inference": (_gated_wkv_inference, False),
}


class OpProgram(ExampleProgram):
    """One of the RECORDERS. One on Hopper's kernels skips the test where they do not run."""

    def __init__(self, name, runtime, precision, B, T, C):
        record, self._hopper = RECORDERS[name]
        if self._hopper and not can_run_hopper(runtime, precision):
            pytest.skip("needs Hopper's kernels")
        subject = SUBJECTS.get(name) or SUBJECTS.get(name.removeprefix("hopper-"))
        if subject and subject.fp8 and (precision == "strict" or not runtime.has_fp8):
            pytest.skip("needs FP8")
        super().__init__(Program(runtime, precision), B, T)
        with self.variants():
            record(self.p, self.uploads, Maker(B, T), C)

    def variants(self):
        """Within this, ops take the same kernels as this program's."""
        return forced(self.p.runtime, self._hopper, self.p.runtime.processors)

    @property
    def nbytes(self):
        buffers = {x.buffer for launch in self.p.launches for x, _ in launch.accesses()}
        return sum(buffer.nbytes for buffer in buffers)

    def run(self, inspector):
        self.fill(lambda x: self.p.runtime.zeros(x.shape, x.dtype).buffer.memory)
        run_once(self.p, inspector)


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
