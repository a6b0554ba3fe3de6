"""The array libraries that a kernel may be written for, behind one interface.

Each is imported only when it is asked for.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from inspect import unwrap
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError, check_choice

Kernel = Callable[..., Any]


class ContractError(Exception):
    """The kernel returned something other than its signature promises."""


class Framework(ABC):
    """An array library on one device: how to move arrays, and how to differentiate a kernel."""

    name: ClassVar[str]
    device: str  # in words

    def __init__(self, device: str | None) -> None:
        try:
            self.library: Any = import_module(self.name)
        except ImportError as error:
            raise BackendUnavailableError(f"{self.name} cannot be imported: {error}.") from error
        try:
            self._open(device)
            with self.active(np.dtype(np.float32)):
                self.download(self.upload(np.ones(1, np.float32)))
        except Exception as error:  # each library has its own for a device that is not there
            cause = str(error).partition("\n")[0].rstrip(".")
            wanted = f"the device {device!r}" if device else "its default device"
            raise BackendUnavailableError(f"{self.name} cannot use {wanted}: {cause}.") from error

    @abstractmethod
    def _open(self, device: str | None) -> None: ...

    @abstractmethod
    def upload(self, x: Array) -> Any:
        """Return a contiguous copy on the device."""

    def download(self, x: Any) -> Array:
        """Return a copy on the host, which stays as it is if the kernel reuses `x`."""
        return np.array(x)

    def active(self, dtype: np.dtype[Any]) -> AbstractContextManager[object]:
        """Return the context in which the kernel is called."""
        return nullcontext()

    def forward(
        self, fn: Kernel, inputs: Sequence[Any], fixed: Sequence[Any]
    ) -> tuple[Any, Kernel]:
        """Return the output, and a function from its gradient to those of `inputs`."""
        result = fn(*inputs, *fixed)
        if not (isinstance(result, tuple | list) and len(result) == 2 and callable(result[1])):
            raise ContractError(
                f"a {self.name} kernel returns (output, backward), not {describe(result)}"
            )
        return result[0], result[1]

    def tf32_remedy(self) -> str:
        """Say how to stop float32 matmuls from running in tf32, if the framework lets them."""
        return ""


class NumPy(Framework):
    name, device = "numpy", "the CPU"

    def _open(self, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise ValueError("it has only 'cpu'")

    def upload(self, x: Array) -> Any:
        return x.copy()


class CuPy(Framework):
    name = "cupy"

    def _open(self, device: str | None) -> None:
        kind, _, number = (device or "cuda").partition(":")
        if kind != "cuda":
            raise ValueError("it has only 'cuda' and 'cuda:N'")
        self._gpu = self.library.cuda.Device(int(number) if number else None)
        self.device = self.library.cuda.runtime.getDeviceProperties(self._gpu.id)["name"].decode()

    def active(self, dtype: np.dtype[Any]) -> AbstractContextManager[object]:
        return self._gpu

    def upload(self, x: Array) -> Any:
        return self.library.array(x, order="C")

    def download(self, x: Any) -> Array:
        self._gpu.synchronize()  # the kernel may have used a stream of its own
        return np.array(self.library.asnumpy(x))


class Torch(Framework):
    name = "torch"

    def _open(self, device: str | None) -> None:
        torch = self.library
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._cuda = self._device.type == "cuda"
        self.device = "the CPU" if self._device.type == "cpu" else str(self._device)
        if self._cuda:
            self.device = torch.cuda.get_device_name(self._device)

    @contextmanager
    def active(self, dtype: np.dtype[Any]) -> Iterator[None]:
        torch = self.library
        gpu = torch.cuda.device(self._device) if self._cuda else nullcontext()
        with gpu, torch.inference_mode(False), torch.enable_grad():
            yield

    def upload(self, x: Array) -> Any:
        if x.dtype == BFLOAT16:
            return self.upload(x.view(np.int16)).view(self.library.bfloat16)
        return self.library.from_numpy(x.copy()).to(self._device, copy=True)

    def download(self, x: Any) -> Array:
        if x.dtype == self.library.bfloat16:
            return self.download(x.detach().view(self.library.int16)).view(BFLOAT16)
        return np.array(x.detach().cpu().numpy())

    def forward(
        self, fn: Kernel, inputs: Sequence[Any], fixed: Sequence[Any]
    ) -> tuple[Any, Kernel]:
        leaves = [x.requires_grad_() for x in inputs]
        output = fn(*(x.clone() for x in leaves), *fixed)  # a leaf could not be overwritten

        def backward(doutput: Any) -> list[Any]:
            self.library.autograd.backward(output, doutput)
            return [x.grad for x in leaves]

        return output, backward

    def tf32_remedy(self) -> str:
        remedy = (
            "give Triton's tl.dot input_precision='ieee', and keep "
            "torch.set_float32_matmul_precision at 'highest'"
        )
        return remedy if self._cuda else ""


class Jax(Framework):
    name = "jax"

    def _open(self, device: str | None) -> None:
        kind, _, number = (device or "").partition(":")
        self._device = self.library.devices(kind or None)[int(number or 0)]
        self.device = "the CPU" if self._device.platform == "cpu" else self._device.device_kind

    @contextmanager
    def active(self, dtype: np.dtype[Any]) -> Iterator[None]:
        jax = self.library
        before = jax.config.jax_enable_x64
        jax.config.update("jax_enable_x64", before or dtype == np.float64)
        try:
            with jax.default_device(self._device):
                yield
        finally:
            jax.config.update("jax_enable_x64", before)

    def upload(self, x: Array) -> Any:
        return self.library.device_put(x.copy(), self._device)

    def forward(
        self, fn: Kernel, inputs: Sequence[Any], fixed: Sequence[Any]
    ) -> tuple[Any, Kernel]:
        def as_tuple(*arguments: Any) -> Any:
            output = fn(*arguments, *fixed)
            return tuple(output) if isinstance(output, list) else output

        return self.library.vjp(as_tuple, *inputs)

    def tf32_remedy(self) -> str:
        remedy = "they are JAX's default, so set jax_default_matmul_precision to 'highest'"
        return remedy if self._device.platform != "cpu" else ""


FRAMEWORKS: dict[str, type[Framework]] = {f.name: f for f in (Torch, Jax, NumPy, CuPy)}


def open_framework(name: str | None, fn: Kernel, device: object) -> Framework:
    name = _detect(fn) if name is None else name
    check_choice("framework", name, tuple(FRAMEWORKS))
    return FRAMEWORKS[name](None if device is None else str(device))


def describe(result: object) -> str:
    if isinstance(result, tuple | list):
        return f"a {type(result).__name__} of {len(result)}"
    return "None" if result is None else f"one {type(result).__name__}"


def _detect(fn: Any) -> str:
    """Guess the framework from the imports of `fn`'s module. NumPy counts only if it is alone."""
    while isinstance(fn := unwrap(fn), partial):
        fn = fn.func
    module = getattr(getattr(fn, "__self__", fn), "__module__", None) or ""
    names = getattr(fn, "__globals__", getattr(sys.modules.get(module), "__dict__", {}))
    used = {module} | {x.__name__ for x in names.values() if isinstance(x, ModuleType)}
    found = {name.partition(".")[0] for name in used} & FRAMEWORKS.keys()
    found = found - {"numpy"} or found
    if len(found) != 1:
        raise GradgateError(
            f"The kernel's imports do not show its framework; name one of {', '.join(FRAMEWORKS)}."
        )
    return found.pop()
