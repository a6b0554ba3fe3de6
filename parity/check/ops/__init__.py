"""The ops that can be checked: each one's signature, cases, inputs and oracle."""

from typing import Any

from gradgate.oracle.spec.errors import GradgateError, check_choice
from gradgate.parity.check.ops.attention import Attention
from gradgate.parity.check.ops.base import Op
from gradgate.parity.check.ops.cross_entropy import CrossEntropy
from gradgate.parity.check.ops.moba import Moba
from gradgate.parity.check.ops.norms import LayerNorm, RmsNorm
from gradgate.parity.check.ops.wkv import Wkv

__all__ = ["Op", "open_op"]

OPS: dict[str, type[Op]] = {
    op.name: op for op in (Wkv, Attention, Moba, LayerNorm, RmsNorm, CrossEntropy)
}


def open_op(name: str, **options: Any) -> Op:
    """Options that are None or False are left at the op's default."""
    check_choice("op", name, tuple(OPS))
    given = {
        key: value for key, value in options.items() if value is not None and value is not False
    }
    for key in given:
        if key not in OPS[name].__dataclass_fields__:
            raise GradgateError(f"{name} has no option {key}.")
    return OPS[name](**given)
