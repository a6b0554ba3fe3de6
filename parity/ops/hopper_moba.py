"""Checks of Hopper's variants of attention over MoBA's lists, which have attention's references."""

from dataclasses import replace
from functools import partial
from unittest import mock

from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import attention, hopper_moba
from gradgate.gpu.ops.attention import Heads
from gradgate.gpu.ops.hopper_attention import BOX, ROWS
from gradgate.gpu.tensor import Tensor
from gradgate.parity.ops.attention import AttentionCase
from gradgate.parity.ops.moba import Moba
from gradgate.parity.samples import HUGE
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, Maker


class HopperMoba(Moba):
    """MoBA with blocks that are large enough for Hopper's kernels."""

    hopper = "only"
    intricate = False
    far = Far(B=(2**28 - 2**20) // 135, T=135)

    def sizes(self, draw: Draw) -> tuple[int, int, int, int]:
        chunk = BOX - 1 + draw.size(3 * BOX + 3, BOX + 1)
        B, H = draw.choice([(1, 1), (1, 2), (2, 1)])
        return B, chunk + draw.size(3 * ROWS, BOX, ROWS, chunk), H, chunk

    def far_examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{**x, "chunk": BOX} for x in self.examples(make, C)]


class FewHeadsAtOnce(AttentionCase):
    """A short row that takes its heads as a long one does: in groups, and in bands of three."""

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        head_bytes = self.T * self.heads.N * p.real.itemsize
        with (
            mock.patch.object(attention, "PARTS_BYTES", 0),
            mock.patch.object(hopper_moba, "BAND_BYTES", 3 * 2 * head_bytes),
        ):
            super().record(p, positions, rng)


GROUPS = FewHeadsAtOnce("hopper-moba-groups", B=2, T=2 * ROWS, H=5, chunk=BOX, top_k=1, hopper=True)
_PLAIN = AttentionCase("hopper-moba", B=1, T=395, chunk=64, top_k=2, hopper=True)
CASES = [
    replace(_PLAIN, H=2, processors=3),
    GROUPS,
    # Blocks that straddle the tiles of keys, and a row whose lists are empty.
    replace(
        _PLAIN,
        name="hopper-moba-documents",
        B=2,
        documents=((70,), (3, 100, 199, 299)),
        chunk=100,
        top_k=1,
    ),
    replace(_PLAIN, name="hopper-moba-128", T=400, chunk=130, heads=Heads(128), sinks=True),
    # Three tiles of keys to a block.
    replace(_PLAIN, name="hopper-moba-huge", T=530, chunk=260, top_k=1, magnitude=HUGE),
    # More lists than a warp cuts into tiles at once. Only the last document has any entries.
    replace(
        _PLAIN, name="hopper-moba-many-lists", T=2200, documents=((*range(60, 1981, 60),),), top_k=1
    ),
]
SUBJECTS = {"hopper-moba": HopperMoba()}

forward = partial(Bug.of, file="kernels/hopper_moba.cu", case="hopper-moba", op="attention_forward")
backward = partial(Bug.of, file="kernels/hopper_moba.cu", case="hopper-moba-documents",
                   op="attention_backward")  # fmt: skip
BUGS = [
    forward("list-tiles-overwritten", Kind.CARRY, "used += __shfl_sync", "used = __shfl_sync",
            case="hopper-moba-many-lists"),
    forward("gathered-rows-unawaited", Kind.WAIT, "wait_for_copies(); fence_async_proxy();", ""),
    forward("gathered-rows-barrier", Kind.BARRIER, "__syncwarp();", "", before="if (lane_index()"),
    forward("list-keys-for-values", Kind.INDEX, "key, (2 * H + job.head) * N);",
            "key, (H + job.head) * N);", check="attention_forward.y"),
    forward("list-group-from-first-head", Kind.STRAY, "first_head +", "",
            after="% B, head =", before="number / capacity / B;", case="hopper-moba-groups"),
    backward("list-dq-lse-for-delta", Kind.INDEX, "lse + is_dy * BOX", "lse", check="out.q"),
    backward("key-jobs-skipped", Kind.INDEX, "atomicAdd(taken, 1)", "atomicAdd(taken, 2)",
             needs_emulator=True),
    backward("list-padding-counted", Kind.MASK, "if (column >= end) keys[i] = {0, 0};", "",
             check="out.v"),
    backward("list-mask-one-key-more", Kind.MASK, "- begin) >= count", "- begin) > count",
             check="out.v"),
]  # fmt: skip
