"""Lazily loaded weights, and the checks of shapes and values that all readers share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import Shape
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.parameters import Parameter

Reader = Callable[[], Array | Nf4]

_SLICE = 1 << 18  # elements checked at a time, so that temporaries stay in the cache


class LazyWeights(Mapping[str, Array | Nf4]):
    """A mapping that reads a tensor each time it is asked for, and keeps none."""

    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._readers = readers

    @classmethod
    def joined(cls, *parts: StoredWeights) -> "LazyWeights":
        """The union of the parts, without reading any tensor. A later part overrides a name."""
        return cls({name: partial(part.__getitem__, name) for part in parts for name in part})

    def only(self, names: Iterable[str]) -> "LazyWeights":
        return LazyWeights({name: self._readers[name] for name in names})

    def __getitem__(self, name: str) -> Array | Nf4:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def check_shapes(
    found: Mapping[str, Shape], wanted: Mapping[str, Parameter], origin: object
) -> None:
    """Refuse unless exactly the wanted tensors are there, each in its shape."""
    missing = [name for name in wanted if name not in found]
    extra = [name for name in found if name not in wanted]
    problems = [f"lacks the tensor {_first_of(missing)}"] if missing else []
    problems += [f"holds {_first_of(extra)}, which its config has no place for"] if extra else []
    if problems:
        raise GradgateError(f"{origin} {', and '.join(problems)}.")
    for name, parameter in wanted.items():
        if found[name] != (shape := parameter.shape):
            raise GradgateError(
                f"{name} in {origin} has shape {found[name]}, but its config needs {shape}."
            )


def finite(tensor: Array, name: str, origin: object) -> Array:
    """Return the tensor, or refuse it if it holds NaN or infinity."""
    if not is_finite(tensor):
        raise GradgateError(f"{name} in {origin} holds NaN or infinity.")
    return tensor


def is_finite(tensor: Array) -> bool:
    """Whether all values are finite, by their bits, as `np.isfinite` is slow on 16-bit types."""
    unsigned = np.dtype(f"u{tensor.itemsize}")
    exponent = np.array(np.inf, tensor.dtype).view(unsigned)
    bits = tensor.reshape(-1).view(unsigned)
    starts = range(0, bits.size, _SLICE)
    return all((bits[start : start + _SLICE] & exponent).max() != exponent for start in starts)


def _first_of(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
