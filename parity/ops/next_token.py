"""Checks of drawing the next token, which must be the oracle's but for near-ties."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import next_token as gpu
from gradgate.gpu.ops.next_token import CHUNK, GROUP, MOST_WARPS, Rows, Settings, settings_of
from gradgate.gpu.tensor import UINT8, Tensor, ceil_div
from gradgate.oracle.ops import next_token as oracle
from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.ops.soft_cap import soft_cap_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.sampling import NOT_FINITE, STOPPED, Sampling
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import largest
from gradgate.parity.compare.sampling import SCATTERED
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, LastRow, Maker, OpSubject, Uploads

AXIS_NAMES = {"ids": ("row", "step"), "logprobs": ("row", "step"), "counts": ("slot", "id")}
LARGEST_NOISE = 33 * np.log(2)


@reference(
    dict.fromkeys(Rows._fields, "S") | dict.fromkeys(("logits", "ids", "logprobs"), "S _"),
    as_stored=True,
)
def next_token(
    logits: Array,
    V: int,
    cap: float,
    settings: Array,
    tokens: Array,
    positions: Array,
    slots: Array,
    left: Array,
    key_low: Array,
    key_high: Array,
    drawn: Array,
    states: Array,
    taken: Array,
    counts: Array | None,
    stops: Array | None,
    ids: Array,
    logprobs: Array,
    written: Mapping[str, Array],
) -> Expected:
    """All follows from the kernel's own token if that is right up to rounding."""
    how, live = sampling_of(settings), slots >= 0
    tokens, states, ids, logprobs = tokens.copy(), states.copy(), ids.copy(), logprobs.astype(float)
    gains, ended = list[tuple[int, int]](), left == 1
    moved = bool(cap or counts is not None or how.min_p)
    for r in np.flatnonzero(live):
        x = soft_cap_forward(logits[r, :V].astype(float), cap)
        seen = None if counts is None else counts[slots[r]]
        key = int(key_high[r]) % 2**32 << 32 | int(key_low[r]) % 2**32
        token = accepted(int(written["ids"][r, taken[r]]), x, seen, key, drawn[r], how, moved)
        ids[r, taken[r]], logprobs[r, taken[r]] = token, 0
        if token != NOT_FINITE:
            logprobs[r, taken[r]] = -cross_entropy_forward(x[None], np.array([token])).item()
            tokens[r], states[r] = token, states[r] if stops is None else stops[states[r], token]
            gains.append((slots[r], token))
        ended[r] |= token == NOT_FINITE or states[r] == STOPPED

    exact = {"ids": ids, "tokens": tokens, "states": states, "slots": np.where(ended, -1, slots)}
    exact |= {"positions": positions + live, "drawn": drawn + live, "taken": taken + live}
    exact |= {"left": left - live}
    results = {name: Versus(x, bounds.COPY, 1) for name, x in exact.items()}
    results["logprobs"] = Versus(logprobs, bounds.GATE, max(largest(logprobs), 1))
    if counts is not None:
        errors = written["counts"] - counts
        for place in gains:
            errors[place] -= 2
        if len(slots) > SCATTERED:  # rows outside the sample have changed their own slots
            errors[np.setdiff1d(np.arange(len(counts)), slots)] = 0
        errors = errors if errors.any() else errors[:1, :1]  # all of it would be slow to compare
        results["counts"] = Versus(np.zeros_like(errors), bounds.COPY, 1, got=errors)
    return results


def sampling_of(settings: Array) -> Sampling:
    """The inverse of `settings_of`."""
    own = Settings(*settings.tolist())
    return Sampling(
        temperature=own.noisy / own.inverse_temperature,
        top_k=int(own.top_k),
        top_p=own.top_p,
        min_p=np.exp(-own.min_p_gap * own.inverse_temperature),
        repetition_penalty=own.repetition or 1 / own.inverse_repetition,
        presence_penalty=own.presence,
        frequency_penalty=own.frequency,
        known=int(own.known),
    )


def accepted(
    got: int, logits: Array, counts: Array | None, key: int, index: int, how: Sampling, moved: bool
) -> int:
    """The token that the kernel `got` if rounding can explain it, or else the oracle's.

    Rounding may move the noise and the share that top-p keeps. The two tokens' logits count as
    `moved` only by a cap, a penalty or min-p. Equal ones move together, so a tie excuses nothing.
    """
    best = oracle.next_token(logits, counts, key, index, how)
    if best in (got, NOT_FINITE) or not 0 <= got < how.known:
        return best
    x = oracle.penalized(logits, counts, how)[: how.known]
    error = moved * bounds.SELECTION * largest(np.r_[x[[got, best]], logits[[got, best]], x.max()])
    nudged = x + error * (x == x[got]) - error * (x == x[best])
    if not how.temperature:
        return got if nudged.argmax() == got else best
    noise = oracle.gumbel_noise(np.arange(how.known), key, index)
    noise[got] += bounds.SELECTION * LARGEST_NOISE
    doubt = bounds.SELECTION + _share_in_doubt(x, error, how) if how.top_p < 1 else 0
    for y in (x, nudged):
        scores = (y - y.max()) / how.temperature
        surely, maybe = (
            oracle.kept_tokens(scores, replace(how, top_p=how.top_p * max(share, 0)))
            for share in (1 - doubt, 1 + doubt)
        )
        rivals = np.union1d(surely, np.flatnonzero(y >= y[got]))
        if got in maybe and rivals[(scores + noise)[rivals].argmax()] == got:
            return got
    return best


def _share_in_doubt(x: Array, error: float, how: Sampling) -> float:
    """How much of top-k's weight hangs on logits that nearly tie with the k-th, but not exactly."""
    kth, odds = np.sort(x)[-how.top_k], np.exp((x - x.max()) / how.temperature)
    near = np.abs(x - kth) <= error
    return odds[near].sum() / odds[x >= kth].sum() if how.top_k and np.ptp(x[near]) else 0


def random_inputs(rng: Generator, logits: Array, how: Sampling, steps: int = 3) -> Inputs:
    """Live rows for logits (R,V), in shuffled slots, with NaN in the padding."""
    R, V = logits.shape
    x: dict[str, Any] = {name: rng.integers(-(2**31), 2**31, R) for name in ("key_low", "key_high")}
    x |= {"positions": rng.integers(1000, size=R), "drawn": rng.integers(2**20, size=R)}
    x |= {"tokens": rng.integers(V, size=R), "slots": rng.permutation(R + 1)[:R]}
    x |= {"left": rng.integers(1, steps + 1, R), "states": rng.integers(3, size=R)}
    x |= {"taken": rng.integers(2, size=R), "ids": rng.integers(V, size=(R, steps + 1))}
    x |= {"logprobs": -rng.random((R, steps + 1)), "settings": settings_of(how, V)}
    x |= {"logits": np.pad(logits, ((0, 0), (0, -V % GROUP)), constant_values=np.nan)}
    if how.penalizes:
        x |= {"counts": rng.choice([0, 0, 0, 0, 1, 1, 2, 3, 4, 7, 600], (R + 1, V))}
    if how.stops is not None:
        x |= {"stops": how.stops}
    return {**x, "V": V}


def random_stops(rng: Generator, V: int) -> Array:
    return rng.choice([0, 1, 2, 0, 1, 2, STOPPED], (3, V)).astype(np.uint8)


def record(p: Program, up: Uploads, x: Inputs, times: int = 1) -> None:
    V, steps, anything = x["V"], x["ids"].shape[1], (2**31, -(2**31))
    limits = {"slots": (len(x["counts"]) if "counts" in x else 2**31, -1)}
    limits |= {"taken": (steps + 1 - times, 0)}
    limits |= {"states": (len(x["stops"]), 0)} if "stops" in x else {}
    rows = Rows(*(up.indices(name, *limits.get(name, anything)) for name in Rows._fields))
    counts = up.indices("counts", 2**30) if "counts" in x else None
    stops = p.runtime.tensor(x["stops"], UINT8) if "stops" in x else None
    inputs = up.real("logits"), V, x.get("cap", 0.0), up.float32("settings")
    outputs = up.indices("ids", V), up.float32("logprobs")
    for _ in range(times):
        gpu.next_token(p, *inputs, rows, counts, stops, *outputs)


@dataclass(frozen=True)
class NextTokenCase(OpCase):
    """Two steps of B rows of V logits, with each of the `samplings`.

    The logits are normal, times `magnitude`, plus `offset`. Those of every other row are whole
    numbers, so that many are tied. A `broken` case has an idle row, and three that are not finite.
    """

    V: int = 1101
    samplings: tuple[Sampling, ...] = (Sampling(),)
    offset: float = 0
    cap: float = 0
    broken: bool = False

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        for how in self.samplings:
            logits = rng.normal(self.offset, self.magnitude, (self.B, self.V))
            logits[::2] = logits[::2].round()
            stops = random_stops(rng, self.V) if how.penalizes or self.broken else None
            x = random_inputs(rng, logits, replace(how, stops=stops))
            if self.broken:
                x["slots"][0], x["left"][:4] = -1, 3
                x["logits"][[1, 2, 3], [0, CHUNK, self.V - 1]] = np.nan, np.inf, -np.inf
            record(p, Uploads(p, x), {**x, "cap": self.cap}, times=2)


class NextToken(OpSubject):
    def strategy(self, draw: Draw) -> Inputs:
        R, V = draw.size(6), draw.size(draw.choice((40, 1600, 1600, 20_000)), GROUP, CHUNK)
        logits = draw.values(R, V, odds=3) * draw.choice((1, 4, 16))
        how = Sampling(
            temperature=draw.choice((1, 0.7, 2, 0, 1e-30, 1e30)),
            top_k=draw.choice((0, 0, 1, 2, 20, draw.size(V + 1))),
            top_p=draw.choice((1, 0.95, 0.5, 0.1, 1e-30)),
            min_p=draw.choice((0, 0, 0.05, 0.5, 1)),
            repetition_penalty=draw.choice((1, 1, 1.3, 0.5)),
            presence_penalty=draw.choice((0, 0, 1.5, -0.3)),
            frequency_penalty=draw.choice((0, 0, 0.2, -0.01)),
            known=draw.size(V) if draw.one_in(3) else 0,
            stops=random_stops(draw.rng, V) if draw.one_in(2) else None,
        )
        x = random_inputs(draw.rng, logits.round() if draw.one_in(4) else logits, how)
        if draw.one_in(4):
            x["slots"][draw.size(R) - 1] = -1
        if "stops" in x:  # a saved case has only signed integers
            x = {**x, "stops": x["stops"].astype(np.int32)}
        return {**x, "cap": draw.choice((0.0, 0.0, 30.0, 2.0))}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        """Each row has one token left, so that it ends in the same slot for any batch."""

        def rows(value: Array | int, *shape: int) -> LastRow:
            return np.full((make.T, *shape), value).view(LastRow)

        x = {name: rows(np.arange(make.T)) for name in Rows._fields}
        x |= {"slots": make.last_tokens, "left": rows(1), "states": rows(1)}
        x |= {"ids": rows(1, make.T + 1), "logprobs": make.rows(make.T + 1)}
        x |= {"logits": make.rows(ceil_div(C, GROUP) * GROUP), "counts": rows(np.arange(C) % 5, C)}
        how = Sampling(top_k=20, top_p=0.9, frequency_penalty=0.5)
        stops = np.arange(2 * C).reshape(2, C) % 2
        return [{**x, "V": C, "settings": settings_of(how, C), "stops": stops}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        record(p, up, x)


PENALTIES = Sampling(0.7, repetition_penalty=1.7, presence_penalty=0.6, frequency_penalty=-0.002)
WIDE = (MOST_WARPS + 2) * CHUNK + 3  # a warp takes several chunks
WIDEST = (32 * MOST_WARPS + 40) * CHUNK  # and so does a thread

case = partial(NextTokenCase, T=1)
CASES = [
    case("next-token", B=24, samplings=(
        Sampling(), Sampling(0), Sampling(0.7, top_p=0.6), Sampling(1.5, min_p=0.3),
        Sampling(3, top_k=3), Sampling(2, 30, 0.5, 0.2), Sampling(known=CHUNK - 1, top_k=2),
    )),
    case("next-token-few", B=60, V=7, samplings=(
        *(Sampling(1, *x) for x in product((0, 3), (1, 0.5))),
        PENALTIES, Sampling(1e30, top_p=0.5, known=4),
    )),
    case("next-token-close", B=60, V=7, offset=1, magnitude=2e-7, samplings=(
        Sampling(0), Sampling(top_k=3), Sampling(top_p=0.5),  # on neighbouring floats
    )),
    case("next-token-penalties", B=24, offset=-2, samplings=(
        PENALTIES, replace(PENALTIES, temperature=0), replace(PENALTIES, top_k=4, top_p=0.7),
        Sampling(repetition_penalty=0.6, presence_penalty=-1, frequency_penalty=0.5),
    )),
    case("next-token-extremes", B=6, samplings=(
        *(Sampling(*x) for x in product((1e-30, 1e30), (0, 1100), (0.9, 1e-30))),
        Sampling(min_p=1), Sampling(known=1), Sampling(repetition_penalty=1e-30),
    )),
    case("next-token-capped", B=12, cap=5, magnitude=3, samplings=(PENALTIES, Sampling(top_p=0.8))),
    case("next-token-huge", B=12, magnitude=200, offset=-1000, samplings=(
        Sampling(150, top_p=0.7), Sampling(100, 3), Sampling(0), replace(PENALTIES, top_p=0.5),
    )),
    case("next-token-broken", B=6, broken=True, samplings=(Sampling(top_p=0.9), PENALTIES)),
    case("next-token-wide", B=4, V=WIDE, samplings=(
        Sampling(0), Sampling(top_p=0.3), Sampling(9, 20, 0.6), Sampling(9, 300),
    )),
    case("next-token-widest", B=2, V=WIDEST, magnitude=1e4, samplings=(Sampling(9e4, 500, 0.7),)),
]  # fmt: skip
SUBJECTS = {"next-token": NextToken()}

bug = partial(Bug.of, file="kernels/next_token.cu", case="next-token", op="next_token")
BUGS = [
    bug("philox-nine-rounds", Kind.SHORT, "turn < 10", "turn < 9", file="kernels/philox.cuh"),
    bug("next-token-negative-infinity-passes", Kind.TERM, "+ 0 * x", "", case="next-token-broken"),
    bug("next-token-crossing-token-dropped", Kind.MASK, "weight_from(floor) <",
        "weight_from(fminf(best.logit, top) + (best.logit == top)) <", case="next-token-few"),
    bug("next-token-top-p-of-all", Kind.TERM, "total = weight_from(floor);", ";"),
    bug("next-token-prompt-loses-presence", Kind.MASK, "count > 1", "count > 0",
        case="next-token-penalties"),
    bug("next-token-same-noise-again", Kind.FROZEN, "row.drawn + 1", "row.drawn"),
    bug("next-token-logprob-not-capped", Kind.TERM, "row.capped(get(row.logits + token))",
        "get(row.logits + token)", case="next-token-capped"),
    bug("next-token-barrier-empty", Kind.BARRIER, "__syncthreads();", "", before="u32 found"),
    bug("next-token-barrier-counted", Kind.BARRIER, "__syncthreads();", "", before="int own"),
]  # fmt: skip
