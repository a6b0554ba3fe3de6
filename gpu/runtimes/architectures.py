"""The properties of each GPU architecture that the kernels depend on. 90 stands for sm_90."""

import os
from collections.abc import Collection

from gradgate.oracle.spec.errors import check_choice

OLDEST = 80  # Ampere
ADA = 89  # the first with FP8
HOPPER = 90
COMPILED = (80, 89, 90, 100, 120)  # those that `make kernels` checks
TEGRA = frozenset({87, 88, 101, 110})  # Jetson Orin is 87, and Thor is 101 or, from CUDA 13 on, 110
PORTABLE = OLDEST
PORTABLE_SWITCH = "GRADGATE_PORTABLE"
LEAST_SHARED_BYTES = 99 << 10  # an RTX 4090's. An A100 has more, but takes the same tiles.

_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


def shared_limit(architecture: int) -> int:
    """The bytes of shared memory that a block can have. A GPU that is present is asked instead."""
    return _SHARED_KIB.get(architecture, 0) << 10 or LEAST_SHARED_BYTES


def target_for(architecture: int, known: Collection[int]) -> int | None:
    """The architecture to compile for, among those that a compiler knows, if there is one.

    A GPU also runs the code of the first of its generation, as sm_103 does sm_100's. A Tegra
    runs only its own code, and no other GPU runs that.
    """
    if architecture in known:
        return architecture
    first = architecture - architecture % 10
    return first if first in known and TEGRA.isdisjoint((first, architecture)) else None


def portable_is_forced() -> bool:
    """Whether GRADGATE_PORTABLE makes every GPU use the source and the launches of sm_80."""
    value = os.environ.get(PORTABLE_SWITCH) or "0"
    check_choice(PORTABLE_SWITCH, value, ("0", "1"))
    return value == "1"
