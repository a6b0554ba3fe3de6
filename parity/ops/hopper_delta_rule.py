"""Checks of Hopper's variant of the delta rule's last kernel, which has the rule's references."""

from dataclasses import replace
from functools import partial

from gradgate.gpu.ops.delta_rule import HOPPER_SIZE, DeltaHeads
from gradgate.parity.ops.delta_rule import QWEN_HEADS, SMALL, DeltaRule
from gradgate.parity.samples import HUGE
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.subject import Far


class HopperDeltaRule(DeltaRule):
    hopper, intricate, head_sizes = "only", False, (HOPPER_SIZE,)
    far = Far(C=HOPPER_SIZE)


_HOPPER = replace(SMALL, name="hopper-delta-rule", heads=QWEN_HEADS, hopper=True)
CASES = [
    replace(_HOPPER, T=75, H=4, documents=((21, 23), (64,)), magnitude=HUGE),  # two jobs to a block
    # A slice of two chunks, and an odd number of value heads for each key head.
    replace(_HOPPER, name="hopper-delta-rule-long", B=1, T=260, H=3, heads=DeltaHeads(128, 3),
            documents=(), decays=(-9, -3), wipes=0.01, processors=1),
]  # fmt: skip
SUBJECTS = {"hopper-delta-rule": HopperDeltaRule()}

bug = partial(Bug.of, file="kernels/hopper_delta_rule.cu", case="hopper-delta-rule",
              op="delta_rule_backward")  # fmt: skip
BUGS = [
    bug("hopper-delta-keys-of-value-head", Kind.INDEX, "chunk.start, chunk.key_head()",
        "chunk.start, chunk.head", after="k, chunk.row,"),
    bug("hopper-delta-pairs-unawaited", Kind.WAIT, "wait(s.terms_full, n); k.add_times_transposed",
        "k.add_times_transposed"),
    bug("hopper-delta-upper-pairs", Kind.MASK, "u > at.t ? Tile{}", "u > at.t ? tile_of(d, u)"),
]  # fmt: skip
