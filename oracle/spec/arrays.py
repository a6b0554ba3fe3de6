"""Names for array types."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Weights = Mapping[str, Array]
Grads = dict[str, Array]
