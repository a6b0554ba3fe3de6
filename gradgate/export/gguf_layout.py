"""A model in GGUF's terms: its sizes, and tensors that are computed as they are written."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Shape


@dataclass(frozen=True)
class Tensor:
    """A tensor to write. A `large` one takes the file's type, and the others stay float32."""

    shape: Shape
    read: Callable[[], Array]
    large: bool = False


@dataclass(frozen=True)
class Layout:
    """A model in GGUF's terms. `sizes` are by their keys after the architecture's name."""

    architecture: str
    sizes: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)
