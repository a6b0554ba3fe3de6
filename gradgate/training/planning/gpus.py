"""Common GPUs by name, as far as planning a run's memory has to know them."""

import re
from typing import NamedTuple

from gradgate.backends import open_kernels
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.runtimes.dry import DescribedGpu
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError

CONTEXT_GIB = 0.6  # what starting CUDA takes


class Gpu(NamedTuple):
    """A kind of GPU. `gib` is about what CUDA offers, which is less than its name says."""

    gib: float
    architecture: int
    processors: int


GPUS = {
    "RTX 3060": Gpu(11.6, 86, 28),
    "RTX 4070": Gpu(11.6, 89, 46),
    "RTX 5080": Gpu(15.4, 120, 84),
    "RTX 4080": Gpu(15.5, 89, 76),
    "L4": Gpu(21.9, 89, 58),
    "A10": Gpu(21.9, 86, 72),
    "RTX 3090": Gpu(23.5, 86, 82),
    "RTX 4090": Gpu(23.5, 89, 128),
    "RTX 5090": Gpu(31.3, 120, 170),
    "A100-40GB": Gpu(39.3, 80, 108),
    "A40": Gpu(44.3, 86, 84),
    "L40S": Gpu(44.3, 89, 142),
    "RTX A6000": Gpu(47.4, 86, 84),
    "A100-80GB": Gpu(79.1, 80, 108),
    "H100": Gpu(79.1, 90, 132),
    "RTX PRO 6000": Gpu(94.9, 120, 188),
    "H200": Gpu(139.7, 90, 132),
    "B200": Gpu(178.3, 100, 148),
}
_UNNAMED = GPUS["RTX 4090"]  # it takes the portable kernels, as most GPUs do


def open_gpu(name: str | None) -> Runtime:
    """The GPU to plan for: the one that `--card` names, or else the one here."""
    try:
        return open_kernels("cuda") if name is None else described_gpu(name)
    except BackendUnavailableError as reason:
        raise GradgateError(f"Give --card a GPU's name or its GiB. {reason}") from None


def described_gpu(text: str) -> DescribedGpu:
    """A stand-in for a GPU, by its name in any spelling or by its GiB."""
    name = next((name for name in GPUS if _plain(name) == _plain(text)), None)
    size = re.fullmatch(r"(\d{1,6}(\.\d+)?) ?(gi?b?)?", text.strip().lower())
    if name:
        gpu = GPUS[name]
    elif size and CONTEXT_GIB < float(size[1]) < 1000:  # above that are the names of other GPUs
        gpu = _UNNAMED._replace(gib=float(size[1]))
        name = f"a GPU of {gpu.gib:g} GiB"
    else:
        names = ", ".join(GPUS)
        raise GradgateError(f"--card must be from 1 to 999 GiB or one of {names}, not {text!r}.")
    free = (gpu.gib - CONTEXT_GIB) * 2**30
    return DescribedGpu(name, free, gpu.architecture, gpu.processors)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|gi?b?$|[ _-]", "", name.lower())
