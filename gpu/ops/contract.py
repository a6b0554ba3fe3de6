"""Checks for what vectorised loads and stores need of a tensor."""

from gradgate.gpu.tensor import WIDEST_ACCESS, Tensor


def expect_aligned(*tensors: Tensor | None) -> None:
    """Checks the alignment, which every buffer has but a view may lack. None is skipped."""
    for tensor in tensors:
        if tensor is not None and tensor.offset % WIDEST_ACCESS:
            raise ValueError(
                f"Expected a tensor aligned to {WIDEST_ACCESS} bytes, not a view of shape "
                f"{tensor.shape} at byte {tensor.offset}."
            )


def expect_multiple(step: int, width: int) -> None:
    if width % step:
        raise ValueError(f"Expected a width that is a multiple of {step}, not {width}.")
