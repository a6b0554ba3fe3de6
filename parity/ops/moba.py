"""Checks of MoBA's selection, and of attention over the selected blocks."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from gradgate.gpu.ops.attention import STAGE_TOKENS, Heads
from gradgate.gpu.ops.moba import HEAD_SIZES
from gradgate.gpu.ops.spans import CHUNK
from gradgate.oracle.ops import moba
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check
from gradgate.parity.compare.sampling import HeadLayout
from gradgate.parity.ops.attention import AXES, Attention, AttentionCase, split_qkv
from gradgate.parity.samples import HUGE
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker

AXIS_NAMES = {"out": ("batch", "token", "head", "choice")}


@reference(AXES | {"out": "B _ H _"})
def moba_select(
    qkv: Array,
    positions: Array,
    chunk: int,
    written: Mapping[str, Array],
    N: int = HEAD_SIZE,
) -> Expected:
    q, k, _ = split_qkv(qkv, positions, N)
    return {"out": judged_selection(moba.block_scores(q, k, positions, chunk), written["out"])}


def judged_selection(scores: Array, selected: Array) -> Versus:
    """Compares the scores of the chosen blocks, not their numbers, so a near-tie may go either way.

    A block that is repeated, or that is not an earlier one, gets NaN, as does a place left empty.
    """
    top_k = selected.shape[-1]
    too_few = max(top_k - scores.shape[-1], 0)
    scores = np.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(0, too_few)], constant_values=-np.inf)
    best = -np.sort(-scores, axis=-1)[..., :top_k]

    chosen = np.sort(selected, axis=-1)
    empty = chosen == moba.NO_BLOCK
    got = np.take_along_axis(scores, chosen.clip(0, scores.shape[-1] - 1), axis=-1)
    repeated = np.diff(chosen, axis=-1, prepend=moba.NO_BLOCK) <= 0
    invalid = repeated | (chosen >= scores.shape[-1]) | np.isinf(got)
    got = -np.sort(-np.where(empty, -np.inf, np.where(invalid, np.nan, got)), axis=-1)

    unfilled = np.isinf(best)
    got = np.where(unfilled & np.isinf(got), 0, got)
    got[unfilled & (got != 0)] = np.nan
    return Versus(np.where(unfilled, 0, best), bounds.SELECTION, got=got)


class Moba(Attention):
    def sizes(self, draw: Draw) -> tuple[int, int, int, int]:
        """Draws B, T, H and the chunk."""
        B, T, H = draw.size(2), draw.size(200, CHUNK, STAGE_TOKENS), draw.size(2)
        longest = min(T, max(T // draw.choice((1, 3, 6)), 1))
        return B, T, H, draw.size(longest, CHUNK, STAGE_TOKENS)

    def strategy(self, draw: Draw) -> Inputs:
        (B, T, H, chunk), heads = self.sizes(draw), Heads(draw.choice(HEAD_SIZES))
        x = self._inputs(draw, draw.positions(B, T, chunk, STAGE_TOKENS), H, heads)
        if draw.one_in(4):  # every block holds the same keys, so their scores are tied
            _, k, _ = HeadLayout(N=heads.N).heads_of(x["qkv"].reshape(B, T, -1))
            k[:] = k[np.arange(B)[:, None], x["positions"] % chunk]
        return x | {"chunk": chunk, "top_k": draw.choice((1, 2, 3, 5))}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{**x, "chunk": 4, "top_k": 2} for x in super().examples(make, C)]

    def differences(self, x: Inputs) -> list[Check]:
        """Holds the choice of blocks fixed, since it passes no gradient."""
        q, k, _ = HeadLayout(N=x["N"]).heads_of(x["qkv"].reshape(*x["positions"].shape, -1))
        scores = moba.block_scores(q, k, x["positions"], x["chunk"])
        selected = moba.select_blocks(scores, x["top_k"])
        return super().differences({**x, "selected": selected})


CASES = [
    AttentionCase(
        "moba-skipping", B=2, T=523, documents=((70,),), chunk=100, top_k=1, hopper=False
    ),
    AttentionCase("moba-tied", B=1, T=75, H=2, chunk=8, top_k=3, tied=True),
    # Many short lists, more choices than one warp sorts, and a document from a warp's last query.
    AttentionCase("moba-crowded", B=1, T=350, documents=((101, 102, 239),), chunk=2, top_k=3),
    AttentionCase("moba-sinks", B=1, T=139, H=2, chunk=16, top_k=3, sinks=True),
    AttentionCase("moba-huge", B=1, T=75, chunk=8, top_k=3, magnitude=HUGE),
    # Over 256 blocks, of which no query can choose the first.
    AttentionCase("moba-many-blocks", B=1, T=705, documents=((2, 660),), chunk=2, top_k=1),
    # One block more than the scan has threads, and the last query can choose no other.
    AttentionCase("moba-one-more-block", B=1, T=515, documents=((512,),), chunk=2, top_k=1),
    AttentionCase("moba-heads", B=2, T=67, H=3, chunk=4, top_k=1),  # one whole tile of means
    # The first row's documents are so short that its lists are empty.
    AttentionCase("moba-empty-lists", B=2, T=23, documents=((7, 15),), chunk=8, top_k=1),
    AttentionCase("moba-whole-tiles", B=1, T=256, H=2, chunk=32, top_k=4),
    AttentionCase("moba-128", B=1, T=75, H=2, chunk=4, top_k=7, heads=Heads(128)),
]
SUBJECTS = {"moba": Moba()}

select = partial(Bug.of, file="kernels/moba.cu", case="moba-skipping", op="moba_select")
forward = partial(Bug.of, file="kernels/moba_lists.cu", case="moba-tied", op="attention_forward")
backward = partial(Bug.of, file="kernels/attention.cu", case="moba-skipping",
                   op="attention_backward")  # fmt: skip
BUGS = [
    select("moba-selects-worst", Kind.SIGN, "fmaxf(scores[e], LOWEST)", "fmaxf(-scores[e], LOWEST)",
           check="moba_select.out"),
    select("moba-means-rounded", Kind.NUMERICS, "rest -= Pair<real>::of(rest, 0).x();", "rest = 0;",
           case="moba-crowded"),
    forward("lists-count-barrier", Kind.BARRIER, "__syncwarp();", ""),
    forward("lists-scan-barrier", Kind.BARRIER, "__syncthreads();", "", case="moba-crowded"),
    forward("lists-share-an-entry", Kind.ALIAS, "+ rank", "", after="starts[first / chunk]"),
    forward("lists-blocks-not-of-document", Kind.INDEX, "positions[row_and_head / H * T + covered]",
            "covered", case="moba-skipping"),
    forward("moba-block-misses-a-key", Kind.MASK, "keys.begin + chunk;",
            "keys.begin + chunk - 1;", file="kernels/attention.cu", case="moba-skipping"),
    forward("merge-own-block-not-rescaled", Kind.CARRY, "out * rescale + load", "out + load",
            file="kernels/moba_merge.cu"),
    forward("lists-count-earlier-slots", Kind.STRAY, "= total - earlier;", "= total;",
            case="moba-many-blocks"),
    backward("merge-last-gradient-only", Kind.OVERWRITE, "dq += load", "dq = load",
             file="kernels/moba_merge.cu", case="moba-tied", check="out.q"),
]  # fmt: skip
