"""What the kernels that move several elements at once ask of their tensors."""

from gradgate.gpu.tensor import Tensor

WIDEST_ACCESS = 16  # bytes


def expect_aligned(*tensors: Tensor | None) -> None:
    """Every buffer is aligned, but a view need not be. Optional tensors may be None."""
    for tensor in tensors:
        if tensor is not None and tensor.offset % WIDEST_ACCESS:
            raise ValueError(
                f"Expected a tensor aligned to {WIDEST_ACCESS} bytes, not a view of shape "
                f"{tensor.shape} at byte {tensor.offset}."
            )


def expect_multiple(step: int, width: int) -> None:
    if width % step:
        raise ValueError(f"Expected a width that is a multiple of {step}, not {width}.")
