"""The array libraries that a kernel may be written for, behind one interface.

Each is imported only when it is asked for.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from inspect import unwrap
from types import ModuleType
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np

from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError, check_choice

Kernel = Callable[..., Any]
Block = tuple[tuple[int, ...], np.dtype[Any]]  # an array's shape and dtype

CPU = "the CPU"
FREED_COPIES = 2


class ContractError(Exception):
    """The kernel returned something other than its signature promises."""


class Framework(ABC):
    """An array library on one device: how to move arrays, and how to differentiate a kernel."""

    name: ClassVar[str]
    mutable: ClassVar[bool] = True  # whether its arrays can be written to, and have strides
    device: str  # in words

    def __init__(self, device: str | None) -> None:
        try:
            self.library: Any = import_module(self.name)
        except ImportError as error:
            raise BackendUnavailableError(f"{self.name} cannot be imported: {error}.") from error
        try:
            self._open(device)
            self._try_device()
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

    def transpose(self, x: Any) -> Any:
        return x.T

    def active(self, dtype: np.dtype[Any]) -> AbstractContextManager[object]:
        """Return the context in which the kernel is called."""
        return nullcontext()

    @contextmanager
    def uninitialised(self, fill: float, results: Sequence[Block]) -> Iterator[None]:
        """Within this block, new floating-point arrays start out full of `fill`.

        That is certain for the library's `empty` functions. For compiled code it is likely: blocks
        like the `results` are filled and freed, and an allocator hands those out first.
        """

        def filled(empty: Kernel) -> Kernel:
            return lambda *args, **kwargs: self._fill(empty(*args, **kwargs), fill)

        blocks = [self._fill(self._empty(*block), fill) for block in [*results] * FREED_COPIES]
        blocks.clear()
        with ExitStack() as stack:
            for owner, name in self._allocators():
                stack.enter_context(patch.object(owner, name, filled(getattr(owner, name))))
            yield

    def infer(self, fn: Kernel, arguments: Sequence[Any]) -> Any:
        """Return the output alone."""
        result = fn(*arguments)
        return result[0] if _has_backward(result) else result

    def forward(
        self, fn: Kernel, arguments: Sequence[Any], varied: Sequence[int]
    ) -> tuple[Any, Kernel]:
        """Return the output, and a function from its gradient to the `varied` arguments'."""
        result = fn(*arguments)
        if not _has_backward(result):
            raise ContractError(
                f"a {self.name} kernel returns (output, backward), not {describe(result)}"
            )
        return result[0], result[1]

    def tf32_remedy(self) -> str:
        """Say how to stop float32 matmuls from running in tf32, if the framework lets them."""
        return ""

    def works(self) -> bool:
        """Whether the device can still be used. After an illegal access, a GPU cannot."""
        try:
            self._try_device()
        except Exception:
            return False
        return True

    def _try_device(self) -> None:
        with self.active(np.dtype(np.float32)):
            self.download(self.upload(np.ones(1, np.float32)))

    def _allocators(self) -> list[tuple[object, str]]:
        return [(self.library, "empty"), (self.library, "empty_like")]

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self.library.empty(shape, dtype)

    def _fill(self, x: Any, fill: float) -> Any:
        if x.dtype.kind == "f" or x.dtype == BFLOAT16:
            x[...] = fill
        return x


class NumPy(Framework):
    name, device = "numpy", CPU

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
        self.device = CPU if self._device.type == "cpu" else str(self._device)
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

    def transpose(self, x: Any) -> Any:
        return x.permute(*reversed(range(x.ndim)))

    def infer(self, fn: Kernel, arguments: Sequence[Any]) -> Any:
        with self.library.no_grad():
            return fn(*arguments)

    def forward(
        self, fn: Kernel, arguments: Sequence[Any], varied: Sequence[int]
    ) -> tuple[Any, Kernel]:
        # A leaf could not be overwritten, so the kernel gets a copy, in the argument's own memory.
        leaves = {i: arguments[i].clone().requires_grad_() for i in varied}
        output = fn(
            *_with(arguments, {i: arguments[i].detach().copy_(x) for i, x in leaves.items()})
        )

        def backward(doutput: Any) -> list[Any]:
            self.library.autograd.backward(output, doutput)
            return [x.grad for x in leaves.values()]

        return output, backward

    def tf32_remedy(self) -> str:
        remedy = (
            "give Triton's tl.dot input_precision='ieee', and keep "
            "torch.set_float32_matmul_precision at 'highest'"
        )
        return remedy if self._cuda else ""

    def _allocators(self) -> list[tuple[object, str]]:
        torch = self.library
        return [*super()._allocators(), (torch, "empty_strided"), (torch.Tensor, "new_empty")]

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        torch = self.library
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=self._device)

    def _fill(self, x: Any, fill: float) -> Any:
        if type(x) is self.library.Tensor and x.is_floating_point() and x.element_size() > 1:
            x.detach().fill_(fill)
        return x


class Jax(Framework):
    name, mutable = "jax", False

    def _open(self, device: str | None) -> None:
        kind, _, number = (device or "").partition(":")
        self._device = self.library.devices(kind or None)[int(number or 0)]
        self.device = CPU if self._device.platform == "cpu" else self._device.device_kind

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

    @contextmanager
    def uninitialised(self, fill: float, results: Sequence[Block]) -> Iterator[None]:
        """JAX has no `empty` to fill, so only freed blocks are."""
        blocks = [self.upload(np.full(x, fill, dtype)) for x, dtype in [*results] * FREED_COPIES]
        blocks.clear()
        yield

    def forward(
        self, fn: Kernel, arguments: Sequence[Any], varied: Sequence[int]
    ) -> tuple[Any, Kernel]:
        def as_tuple(*inputs: Any) -> Any:
            output = fn(*_with(arguments, dict(zip(varied, inputs, strict=True))))
            return tuple(output) if isinstance(output, list) else output

        return self.library.vjp(as_tuple, *(arguments[i] for i in varied))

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


def imported_by(fn: Any) -> set[str]:
    """Return the frameworks that `fn`'s module imports."""
    while isinstance(fn := unwrap(fn), partial):
        fn = fn.func
    module = getattr(getattr(fn, "__self__", fn), "__module__", None) or ""
    names = getattr(fn, "__globals__", getattr(sys.modules.get(module), "__dict__", {}))
    used = {module} | {x.__name__ for x in names.values() if isinstance(x, ModuleType)}
    return {name.partition(".")[0] for name in used} & FRAMEWORKS.keys()


def _detect(fn: Any) -> str:
    """Guess the framework from the imports of `fn`'s module. NumPy counts only if it is alone."""
    found = imported_by(fn)
    found = found - {"numpy"} or found
    if len(found) != 1:
        raise GradgateError(
            f"The kernel's imports do not show its framework; name one of {', '.join(FRAMEWORKS)}."
        )
    return found.pop()


def _has_backward(result: object) -> bool:
    return isinstance(result, tuple | list) and len(result) == 2 and callable(result[1])


def _with(arguments: Sequence[Any], replaced: Mapping[int, Any]) -> list[Any]:
    return [replaced.get(i, x) for i, x in enumerate(arguments)]
