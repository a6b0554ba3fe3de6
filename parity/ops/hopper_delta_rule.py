"""Checks of Hopper's variants of the delta rule's kernels, which have the rule's references."""

from dataclasses import replace
from functools import partial

from gradgate.gpu.ops.delta_rule import HOPPER_SIZE, DeltaHeads
from gradgate.parity.ops.delta_rule import QWEN_HEADS, SMALL, DeltaRule
from gradgate.parity.samples import HUGE
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.subject import Inputs, Maker


class HopperDeltaRule(DeltaRule):
    hopper, intricate, head_sizes = "only", False, (HOPPER_SIZE,)

    def examples(self, make: Maker, C: int, N: int = HOPPER_SIZE) -> list[Inputs]:
        return super().examples(make, 2 * C, N)


_HOPPER = replace(SMALL, name="hopper-delta-rule", heads=QWEN_HEADS, hopper=True)
CASES = [
    replace(_HOPPER, T=75, H=4, documents=((21, 23), (64,)), magnitude=HUGE),  # two jobs to a block
    replace(_HOPPER, name="hopper-delta-rule-carried", T=9, H=1, heads=DeltaHeads(128),
            documents=((), (4,)), decays=(-7, -3), carried=True),
    # A slice of two chunks, and an odd number of value heads for each key head.
    replace(_HOPPER, name="hopper-delta-rule-long", B=1, T=260, H=3, heads=DeltaHeads(128, 3),
            documents=(), decays=(-9, -3), wipes=0.01, processors=1),
]  # fmt: skip
SUBJECTS = {"hopper-delta-rule": HopperDeltaRule()}

forward = partial(Bug.of, file="kernels/hopper_delta_scan.cu", case="hopper-delta-rule",
                  op="delta_rule_forward")  # fmt: skip
backward = partial(Bug.of, file="kernels/hopper_delta_gradients.cu", case="hopper-delta-rule",
                   op="delta_rule_backward")  # fmt: skip
BUGS = [
    forward("hopper-delta-queries-for-keys", Kind.WIRING, "<false>(q, k, v,", "<false>(k, q, v,"),
    forward("hopper-delta-state-unawaited", Kind.WAIT, "wgmma_wait<0>();", "",
            file="kernels/hopper_delta_tiles.cuh"),
    backward("hopper-delta-gradient-not-carried", Kind.CARRY, "factors, dafter,",
             "factors, nullptr,", after="scan_head<true>(q, k, dy, pairs,",
             file="kernels/hopper_delta_scan.cu"),
    backward("hopper-delta-keys-of-value-head", Kind.INDEX, "s.k.fill(k, chunk, chunk.key_head(),",
             "s.k.fill(k, chunk, chunk.head,"),
    backward("hopper-delta-pairs-unawaited", Kind.WAIT, "wait(s.terms_full, n);", "",
             after="s.keys.release(job);"),
    backward("hopper-delta-pairs-of-last-job", Kind.STALE, "is_first ? Operand{}",
             "is_first && job == 0 ? Operand{}"),
]  # fmt: skip
