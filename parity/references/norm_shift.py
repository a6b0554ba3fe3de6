"""References for LayerNorm with its token shifts."""

import numpy as np

from gradgate.oracle.ops.layer_norm import layer_norm_backward, layer_norm_forward
from gradgate.oracle.ops.token_shift import token_shift_backward, token_shift_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, added, reference


@reference(
    {"x": "BT _", "y": "K BT _"} | dict.fromkeys(("positions", "before", "after"), "B _"),
    internal=("stats",),
)
def norm_shift_forward(
    x: Array, positions: Array, vectors: Array, before: Array | None, after: Array | None
) -> Expected:
    weight, bias, *mixes = vectors
    normed, positions = _preceded(layer_norm_forward(x, weight, bias), positions, before)
    shifted = [token_shift_forward(normed, mix, positions) for mix in mixes] or [normed]
    y = np.stack(shifted)[:, :, 1:].reshape(-1, *x.shape)
    return {"y": y} | ({} if after is None else {"after": normed[:, -1]})


# Never sampled: dx needs all of a row, and the vectors' gradients need all rows.
@reference({"dvectors": "K _"})
def norm_shift_backward(
    dy: Array,
    dresidual: Array | None,
    x: Array,
    positions: Array,
    vectors: Array,
    dvectors: Array | None,
    accumulate: bool,
    before: Array | None,
    dafter: Array | None,
    dbefore: Array | None,
) -> Expected:
    weight, bias, *mixes = vectors
    dnormed, dmixes, expected = dy[0], [], {}
    if mixes:
        normed, places = _preceded(layer_norm_forward(x, weight, bias), positions, before)
        dnormed = np.zeros_like(normed)
        dnormed[:, -1] = 0 if dafter is None else dafter
        for d, mix in zip(dy, mixes, strict=True):
            dinput, dmix = token_shift_backward(_preceded(d, positions)[0], normed, mix, places)
            dnormed += dinput
            dmixes.append(dmix)
        if dbefore is not None:
            expected["dbefore"] = dnormed[:, 0]
        dnormed = dnormed[:, 1:].reshape(x.shape)
    dx, dweight, dbias = layer_norm_backward(dnormed, x, weight)
    if dvectors is not None:
        expected["dvectors"] = added(dvectors, np.stack([dweight, dbias, *dmixes]), accumulate)
    return {"out": added(dresidual, dx)} | expected


def _preceded(x: Array, positions: Array, before: Array | None = None) -> tuple[Array, Array]:
    """x (rows,C) -> (B,1+T,C) and its positions, with a token in front: `before`, or zero."""
    longer = np.pad(x.reshape(*positions.shape, -1), ((0, 0), (1, 0), (0, 0)))
    longer[:, 0] = 0 if before is None else before
    return longer, np.pad(positions, ((0, 0), (1, 0)))
