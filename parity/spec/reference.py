"""A reference: what one op must compute, composed from the oracle's ops.

It has its launcher's name, and takes those of the launcher's arguments that it names: tensors as
float64 arrays, as they were before the op ran. It returns the expected results and written
arguments by name.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from gradgate.oracle.spec.arrays import Array


class Versus(NamedTuple):
    """An expected value with its own bound or scale. `got` replaces what the op wrote."""

    expected: Array
    bound: float
    scale: float = 0
    got: Array | None = None


Expected = Mapping[str, Array | Versus]
Axes = Mapping[str, str]
Drift = Callable[[Mapping[str, Any]], Mapping[str, Array]]


@dataclass(frozen=True)
class Reference:
    """An op's reference function, and how the gate calls it.

    `axes` labels each tensor's axes for `compare.sampling`; "*" stands for the unnamed tensors.

    Some parameter names are special. `rounding` declares that the op rounds intermediates: the
    reference is called again with it, and applies it at those points. If the op `rounds_little`,
    that is done only once a check has failed without. `written` receives the op's actual results.
    Every result must be expected, but for the `internal` ones: they only serve a later op, whose
    own reference does without them. A reference that is `as_stored` gets arrays in their own
    types, and may take the `dtype` in which to compute.

    `sums` are the results that add up over all tokens, and so cannot be had from a sample of them.
    They are checked by themselves, with the labels S, B and BT taken whole.

    `drift` takes the inputs by name, and gives for each result the error that the kernel's float32
    sums may leave and NumPy's do not. An audit consults it before it fails a check.
    """

    function: Callable[..., Expected]
    axes: Axes | Callable[[Mapping[str, Any]], Axes]
    internal: tuple[str, ...]
    as_stored: bool
    sums: tuple[str, ...]
    drift: Drift | None
    rounds_little: bool

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)


REFERENCES: dict[str, Reference] = {}
# For an op whose cost grows faster than its rows' length: a reference for its `picked` tokens.
TOKEN_REFERENCES: dict[str, Reference] = {}

F = TypeVar("F", bound=Callable[..., Expected])


def reference(
    axes: Axes | Callable[[Mapping[str, Any]], Axes],
    internal: tuple[str, ...] = (),
    as_stored: bool = False,
    sums: tuple[str, ...] = (),
    drift: Drift | None = None,
    rounds_little: bool = False,
) -> Callable[[F], F]:
    """Registers a function as the reference of the op of its name."""

    def register(function: F) -> F:
        own = Reference(function, axes, internal, as_stored, sums, drift, rounds_little)
        (TOKEN_REFERENCES if "picked" in own.parameters else REFERENCES)[function.__name__] = own
        return function

    return register


# Users' saved trials have these parameters under other names, and so do all subjects' inputs.
STORED_AS = {"lora_x": "narrow", "lora_w": "wide", "loss_scales": "weights"}


def expected(op: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Calls an op's reference on named inputs. It gets None for those that are absent."""
    found = REFERENCES[op]
    return dict(found.function(**{x: inputs.get(STORED_AS.get(x, x)) for x in found.parameters}))


def added(before: Array | None, change: Array, accumulate: bool = True) -> Array:
    """What a result holds after an op has added `change` to it, or has overwritten it."""
    return before + change if accumulate and before is not None else change
