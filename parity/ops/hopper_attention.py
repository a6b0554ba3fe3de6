"""Checks of Hopper's variants of attention, which have attention's references."""

from dataclasses import replace
from functools import partial

from gradgate.gpu.ops import hopper_attention as gpu
from gradgate.gpu.ops.attention import STAGE_TOKENS, Heads
from gradgate.gpu.ops.spans import CHUNK
from gradgate.parity.ops.attention import (
    GROUPED,
    LARGE,
    LONG,
    SHARP,
    SINKS,
    WINDOW,
    Attention,
    draw_window,
)
from gradgate.parity.samples import HUGE
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker


class HopperAttention(Attention):
    """Attention on rows of which half are so long that every loop runs at least three times."""

    hopper = "only"
    intricate = False
    rows = gpu.ROWS  # of its tiles
    head_sizes = tuple(N for N in gpu.HEAD_SIZES if N != gpu.WIDE)

    def strategy(self, draw: Draw) -> Inputs:
        rows, N = self.rows, draw.choice(self.head_sizes)
        if draw.one_in(2):
            T = 3 * rows + draw.size(2 * rows + 2, STAGE_TOKENS, rows)
            B, G, group = draw.choice([(1, 1, 1), (1, 1, 2), (1, 2, 1), (2, 1, 1)])
        else:
            T = draw.size(3 * rows, CHUNK, STAGE_TOKENS, rows)
            B, G, group = draw.size(2), draw.size(2), draw.choice((1, 2, 3))
        tiles = CHUNK, STAGE_TOKENS, rows
        x = self._inputs(draw, draw.positions(B, T, *tiles), G, Heads(N, group))
        return x | {"window": draw_window(draw, T, *tiles)}


class HopperWideAttention(HopperAttention):
    rows, head_sizes = gpu.BOX, (gpu.WIDE,)

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{**x, "N": gpu.WIDE} for x in super().examples(make, C * gpu.WIDE // gpu.BOX)]


_SHARP, _GROUPED = (replace(case, hopper=True) for case in (SHARP, GROUPED))
_LONG = replace(_GROUPED, T=333, H=2, heads=Heads(128, 2), documents=((), (21, 150, 192)))
_WINDOW = replace(WINDOW, hopper=True, T=384, H=2, documents=((330,),), window=130)
_WIDE = replace(_LONG, B=1, T=267, heads=Heads(256, 2), documents=((21, 256),))
_WIDE_WINDOW = replace(_WINDOW, B=2, T=200, H=1, heads=Heads(256), documents=((70,),), window=66)
_WIDE_LARGE = replace(_WIDE, T=70, H=4, documents=(), sharpness=1, sinks=True, magnitude=HUGE)
CASES = [
    replace(_SHARP, name="hopper-attention-sharp", B=2, T=267, H=1),
    replace(_GROUPED, name="hopper-attention-grouped", B=1, T=37, heads=Heads(64, 3), documents=()),
    # Three jobs to a head, and more shared tiles than the ring has slots.
    replace(_LONG, name="hopper-attention", processors=3),
    replace(SINKS, name="hopper-attention-sinks", hopper=True),
    replace(LARGE, name="hopper-attention-huge", hopper=True),
    # Some rows' largest scores are so large that they are subtracted before they are scaled.
    replace(_SHARP, name="hopper-attention-peaked", B=1, H=1, documents=(), sharpness=100),
    replace(LONG, name="hopper-attention-long", H=2, hopper=True),
    replace(_WINDOW, name="hopper-attention-window"),
    replace(_LONG, name="hopper-attention-96", B=1, T=139, heads=Heads(96, 2), documents=((21,),)),
    replace(_WIDE, name="hopper-attention-256"),
    replace(_WIDE_WINDOW, name="hopper-attention-256-window", processors=1),  # several rounds
    replace(_WIDE_LARGE, name="hopper-attention-256-huge"),
]
SUBJECTS = {"hopper-attention": HopperAttention(), "hopper-wide-attention": HopperWideAttention()}

LOOPS = "kernels/hopper_attention_mainloop.cuh"
forward = partial(Bug.of, file="kernels/hopper_attention.cu", case="hopper-attention-sharp",
                  op="attention_forward")  # fmt: skip
backward = partial(Bug.of, file="kernels/hopper_attention.cu", case="hopper-attention-grouped",
                   op="attention_backward")  # fmt: skip
wide = partial(Bug.of, file="kernels/hopper_wide_attention.cu", case="hopper-attention-256",
               op="attention_backward")  # fmt: skip
BUGS = [
    forward("hopper-attention-total-not-rescaled", Kind.CARRY, "(total * rescale, scores)",
            "(total, scores)", file="kernels/hopper_attention.cuh"),
    forward("hopper-attention-scores-unawaited", Kind.WAIT, "wgmma_wait<1>(); PerRow rescale",
            "PerRow rescale", file=LOOPS),
    forward("hopper-attention-values-released", Kind.EARLY,
            "wgmma_wait<0>(); fence_operand(out); pipeline.release(values);",
            "pipeline.release(values); wgmma_wait<0>();", file=LOOPS),
    forward("hopper-attention-first-keys-unloaded", Kind.ENDLESS, "key + ROWS > begin; key -=",
            "key > begin; key -="),
    forward("results-barrier", Kind.BARRIER, "__syncwarp();", "", before="constexpr int",
            file="kernels/hopper_attention.cuh", case="hopper-attention-grouped"),
    forward("slot-released-before-reading", Kind.EARLY, "Operands<N> own = wait_full(n);",
            "HeadTile& own = wait_full(n);", file="kernels/hopper_attention.cuh"),
    forward("hopper-attention-too-little-shared", Kind.STRAY, "(3 << 10)", "(2 << 10)",
            file="ops/hopper_attention.py", case="hopper-attention-grouped", check="launch"),
    backward("hopper-attention-dq-mean", Kind.SIGN, "dp - along_rows", "dp + along_rows",
             file=LOOPS, check="out.q"),
    backward("hopper-attention-keys-released", Kind.EARLY,
             "wgmma_wait<1>(); fence_operand(scores); if (n > first) pipeline.release(n - 1);",
             "if (n > first) pipeline.release(n - 1); wgmma_wait<1>();",
             file=LOOPS, case="hopper-attention-sharp", check="out.q"),
    backward("hopper-attention-delta-of-dy", Kind.INDEX, "rows.dout.dot(out)",
             "rows.dout.dot(rows.dout)", check="out.q"),
    backward("hopper-attention-queries-released", Kind.EARLY, "release_latest<1>();",
             "release_latest<3>();", file=LOOPS, case="hopper-attention-long"),
    backward("ping-pong-step-missed", Kind.BARRIER, "order.acquire(), order.release();", ""),
    forward("ping-pong-left-open", Kind.BARRIER, "if (warpgroup() == 1) acquire();", "", file=LOOPS,
            case="hopper-attention-grouped"),
    forward("large-shift-not-subtracted", Kind.TERM, "if (any_large)", "if (false)",
            file="kernels/hopper_attention.cuh", case="hopper-attention-peaked"),
    backward("hopper-attention-first-heads-dy", Kind.INDEX, "dy, head * N, BYTES",
             "dy, job.head * N, BYTES", check="out.v"),
    forward("padded-channels-stored", Kind.STRAY, "&& channel < N", "",
            file="kernels/hopper_attention.cuh", case="hopper-attention-96"),
    wide("wide-attention-sums-not-rescaled", Kind.CARRY, "out *= along_rows<RegTile<N>>(rescale);",
         "", op="attention_forward"),
    wide("wide-attention-delta-of-q", Kind.INDEX, "Operands<N>(dout)", "Operands<N>(q)",
         check="out.q"),
    wide("wide-attention-handoff-unawaited", Kind.WAIT, "handoff.wait_full(i);", "",
         after="receive(u32 i) {"),
    wide("wide-attention-dk-unscaled", Kind.TERM, "if (!second) sums *= SCALE;", "", check="out.k"),
]  # fmt: skip
