"""Zero-padding a matrix into a larger one, and cropping its gradient back out."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.tensor import Tensor, ceil_div

THREADS = 256


@op
def pad(p: Program, part: Tensor, out: Tensor, top: int, left: int, scale: float) -> None:
    """out = scale · part from row `top` and column `left` on, and zero around it."""
    window = _window(part, out, top, left)
    blocks = ceil_div(out.size, THREADS)
    sizes = window | {"height": part.shape[0], "count": out.size}
    p.launch(p.variant("pad"), "pad", blocks, THREADS, part=part, out=out, scale=scale, **sizes)


@op
def crop(
    p: Program, whole: Tensor, out: Tensor, top: int, left: int, scale: float, accumulate: bool
) -> None:
    """out (+)= scale · its window of `whole`, in float32."""
    copy_window(p, whole, out, top, left, scale, accumulate)


def copy_window(
    p: Program, whole: Tensor, out: Tensor, top: int, left: int, scale: float, accumulate: bool
) -> None:
    """Launches `crop`'s kernel within another op."""
    window = _window(out, whole, top, left)
    blocks = ceil_div(out.size, THREADS)
    sizes = window | {"count": out.size, "accumulate": accumulate}
    p.launch(p.variant("pad"), "crop", blocks, THREADS, whole=whole, out=out, scale=scale, **sizes)


def _window(part: Tensor, whole: Tensor, top: int, left: int) -> dict[str, int]:
    (height, width), (rows, columns) = part.shape, whole.shape
    if top + height > rows or left + width > columns:
        raise ValueError(f"{part.shape} at ({top}, {left}) does not lie within {whole.shape}.")
    return {"top": top, "left": left, "width": width, "columns": columns}
