"""Drawing each row's next token and advancing the row, so that steps follow without the host."""

import math
from typing import NamedTuple

import numpy as np

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.cross_entropy import MAX_VOCABULARY
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.sampling import Sampling

GROUP, CHUNK = 4, 512  # the tokens that a thread loads together, and that a warp takes
SUMMARY = 7  # floats for each chunk
SUMMARY_WARPS, MOST_WARPS = 4, 32  # in a block of the first kernel, and of the second
TINY, HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Rows(NamedTuple):
    """The sequences of a decoding step, as int32 tensors (R,). A row whose slot is -1 is idle.

    A row's last token stands at its position, and it may draw `left` more. Its sample has a 64-bit
    key, has `drawn` so many tokens, and is in a state of `stops`. It has `taken` so many of `ids`.
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    left: Tensor
    key_low: Tensor
    key_high: Tensor
    drawn: Tensor
    states: Tensor
    taken: Tensor


class Settings(NamedTuple):
    """`Sampling` as the kernels take it. Min-p keeps the logits within its gap of the largest."""

    noisy: float
    inverse_temperature: float
    top_k: float
    top_p: float
    min_p_gap: float
    repetition: float
    inverse_repetition: float
    presence: float
    frequency: float
    known: float


SETTINGS = len(Settings._fields)


def settings_of(how: Sampling, V: int) -> Array:
    """The `settings` (SETTINGS,) in float32. What would round to 0 or infinity stops short."""
    known, noisy = min(how.known or V, V), how.temperature > 0
    settings = Settings(
        noisy=noisy,
        inverse_temperature=max(1 / how.temperature, TINY) if noisy else 1,
        top_k=how.top_k if noisy and how.top_k < known else 0,
        top_p=max(how.top_p, TINY) if noisy else 1,
        min_p_gap=-how.temperature * math.log(how.min_p) if how.min_p else HUGE,
        repetition=how.repetition_penalty,
        inverse_repetition=1 / how.repetition_penalty,
        presence=how.presence_penalty,
        frequency=how.frequency_penalty,
        known=known,
    )
    return np.clip(settings, -HUGE, HUGE).astype(np.float32)


@op
def next_token(
    p: Program,
    logits: Tensor,
    V: int,
    cap: float,
    settings: Tensor,
    rows: Rows,
    counts: Tensor | None,
    stops: Tensor | None,
    ids: Tensor,
    logprobs: Tensor,
) -> None:
    """Draws from logits (R, V padded), soft-capped by any `cap`, and advances the live rows.

    A row's token and the model's own log-probability of it go to column `taken` of ids and logprobs
    (R, steps). counts (slots,V) gains 2 for it, and stops (states,V) gives the row's next state.
    The row becomes idle once nothing is left or the state is STOPPED. So it does if its logits are
    not finite: it then gets NOT_FINITE and 0, and keeps its token and its state.
    """
    (R, stride), steps = logits.shape, ids.shape[-1]
    if V > MAX_VOCABULARY:
        raise GradgateError(f"The kernels take vocabularies up to {MAX_VOCABULARY}, not {V}.")
    if not 0 < V <= stride:
        raise ValueError(f"{V} logits cannot be padded to {stride}.")
    expect_multiple(GROUP, stride)
    expect_aligned(logits)
    expect_shape((SETTINGS,), settings)
    expect_shape((R,), *rows)
    expect_shape((R, steps), ids, logprobs)
    for table in filter(None, (counts, stops)):
        expect_shape((table.shape[0], V), table)

    variant, chunks = p.variant("next_token"), ceil_div(V, CHUNK)
    shared: dict[str, Argument] = {"logits": logits, "settings": settings, "counts": counts}
    shared |= {"summaries": p.empty(R, chunks * SUMMARY, dtype=FLOAT32)}
    shared |= {"cap": cap, "V": V, "stride": stride, "chunks": chunks}
    read = {name: getattr(rows, name) for name in ("slots", "key_low", "key_high", "drawn")}
    grid = R, ceil_div(chunks, SUMMARY_WARPS)
    p.launch(variant, "summarize_chunks", grid, 32 * SUMMARY_WARPS, **shared, **read)
    others = rows._asdict() | {"stops": stops, "ids": ids, "logprobs": logprobs, "steps": steps}
    p.launch(variant, "next_token", R, 32 * min(chunks, MOST_WARPS), **shared, **others)
