"""What WKV and the delta rule do with a state S[value channel, key channel] for each head."""

from gradgate.oracle.ops.hooks import replaceable
from gradgate.oracle.spec.arrays import Array


def carried(S: Array, positions: Array, t: int) -> Array:
    """The state or its gradient, zeroed in the rows where a document starts at token t."""
    continues = positions[:, t] > 0
    return S if t == 0 or continues.all() else S * continues[:, None, None, None]


@replaceable
def read_state(S: Array, x: Array) -> Array:
    return (S @ x[..., None])[..., 0]


def outer(x: Array, y: Array) -> Array:
    return x[..., :, None] * y[..., None, :]
