"""`gradgate check`."""

import sys
from functools import cache, partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from gradgate.cli.reports import (
    FAILED,
    HtmlOption,
    JsonOption,
    prepare_report,
    write_page,
    write_report,
)
from gradgate.oracle.spec.errors import GradgateError, check_positive
from gradgate.terminal import note, printable

if TYPE_CHECKING:
    from gradgate.parity.check.run import Checker


def _limit(meaning: str, metavar: str = "SIZE=N") -> Any:
    return Option(metavar=metavar, help=f"{meaning}; may be repeated.")


def check(
    op: Annotated[
        str,
        Argument(
            metavar="OP",
            help="What it computes: attention, moba, wkv7, gated_delta_rule, rope, swiglu, "
            "layer_norm, rms_norm, cross_entropy or linear_cross_entropy; or MODULE:FUNCTION, your "
            "own forward in NumPy or PyTorch.",
        ),
    ],
    kernel: Annotated[
        str,
        Argument(metavar="MODULE:FUNCTION", help="The kernel; path/to/file.py:function works too."),
    ],
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="NAME=SHAPE",
            help="An argument of your own op, as 'x=B T C'; give each, in order.",
        ),
    ] = None,
    framework: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Whose arrays it takes: torch, jax, numpy or cupy. Default: the one that its "
            "module imports.",
        ),
    ] = None,
    dtype: Annotated[
        str, Option(metavar="NAME", help="The inputs' type: float64, float32, bfloat16 or float16.")
    ] = "float32",
    device: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Where it runs: cpu, cuda or cuda:N. Default: a GPU if there is one.",
        ),
    ] = None,
    multiple_of: Annotated[
        list[str] | None, _limit("Try only multiples of N for this size, as T=16")
    ] = None,
    at_least: Annotated[list[str] | None, _limit("Try no less for this size, as T=2")] = None,
    at_most: Annotated[list[str] | None, _limit("Try no more for this size, as C=4096")] = None,
    one_of: Annotated[
        list[str] | None, _limit("Try only these values for this size, as N=64,128", "SIZE=N,...")
    ] = None,
    sizes: Annotated[
        list[str] | None,
        Option(
            metavar="SIZE=N,...",
            help="Real sizes to check as well, as B=8,T=4096, or none; may be repeated. Default: "
            "on a GPU, those of a large model.",
        ),
    ] = None,
    contiguous: Annotated[
        bool, Option("--contiguous", help="The kernel takes only contiguous inputs.")
    ] = False,
    overwrites: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="An input that the kernel may change; may be repeated."),
    ] = None,
    forward_only: Annotated[
        bool, Option("--forward-only", help="The kernel has no backward pass.")
    ] = False,
    grouped: Annotated[
        bool,
        Option(
            "--grouped",
            help="Share heads: k and v, or in gated_delta_rule q and k, have fewer.",
        ),
    ] = False,
    window: Annotated[
        bool, Option("--window", help="attention takes a sliding window's length after v.")
    ] = False,
    documents: Annotated[
        bool,
        Option(
            "--documents",
            help="Pack documents in rows; the kernel's last argument is their positions.",
        ),
    ] = False,
    state: Annotated[
        bool,
        Option(
            "--state", help="wkv7 or gated_delta_rule takes a state and returns (y, final_state)."
        ),
    ] = False,
    interleaved: Annotated[
        bool, Option("--interleaved", help="rope turns neighbouring channels, not the two halves.")
    ] = False,
    eps: Annotated[
        float | None,
        Option(
            metavar="X", help="A norm's epsilon. Default: 1e-5 for layer_norm, 1e-6 for rms_norm."
        ),
    ] = None,
    reduction: Annotated[
        str | None,
        Option(metavar="NAME", help="A loss's: none, mean or sum. Default: none."),
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="Decides the random inputs.")] = 0,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long one pass may take, compiling included.")
    ] = 120,
    json: JsonOption = None,
    html: HtmlOption = None,
) -> None:
    """Check your own kernel against the oracle.

    For torch and jax, the function is the forward. For numpy and cupy it returns (output,
    backward), and backward(doutput) returns the inputs' gradients. Exits 0 if it passes, 1 if not,
    2 if it could not run.

    \b
    attention             fn(q, k, v)            all [B,T,H,N]; causal
    moba                  fn(q, k, v, chunk, top_k)
    wkv7                  fn(r, w, k, v, a, b)   all [B,T,H,N]; decay exp(-exp(w))
    gated_delta_rule      fn(q, k, v, g, beta)   g, beta [B,T,H]; decay exp(g)
    rope                  fn(x, cos, sin)        [B,T,H,N], tables [T,N/2]
    swiglu                fn(gate, up)           both [B,T,C]
    layer_norm            fn(x, weight, bias)    x [B,T,C]
    rms_norm              fn(x, weight)
    cross_entropy         fn(logits, targets)    [T,V], [T] -> each token's loss
    linear_cross_entropy  fn(x, weight, targets) [T,C], [V,C], [T]
    """
    from gradgate.parity.check.isolation import run_isolated

    check_positive("--timeout", timeout)
    real = [_read_limits("--sizes", text.split(",")) for text in sizes or [] if text != "none"]
    options = {
        "inputs": _read_inputs(inputs),
        "framework": framework,
        "dtype": dtype,
        "device": device,
        "multiple_of": _read_limits("--multiple-of", multiple_of),
        "at_least": _read_limits("--at-least", at_least),
        "at_most": _read_limits("--at-most", at_most),
        "one_of": _read_limits("--one-of", one_of),
        "sizes": real if sizes else None,
        "contiguous": contiguous,
        "overwrites": overwrites or [],
        "forward_only": forward_only,
        "grouped": grouped,
        "window": window,
        "documents": documents,
        "state": state,
        "interleaved": interleaved,
        "eps": eps,
        "reduction": reduction,
        "seed": seed,
    }
    prepare_report(json, html)
    report = run_isolated(partial(_prepare, op, kernel, options), timeout, note)
    print(printable(str(report)), flush=True)
    write_report(json, report.as_json())
    write_page(html, f"{kernel}: {report.title}", report.cases)
    if not report.passed:
        raise Exit(FAILED)


def _prepare(op: str, kernel: str, options: dict[str, Any]) -> "Checker":
    """Import the user's code and prepare the check. This runs in the worker."""
    from gradgate.checking import prepare_check

    return prepare_check(_find(op) if ":" in op else op, _find(kernel), **options)


def _read_inputs(texts: list[str] | None) -> dict[str, str] | None:
    inputs: dict[str, str] = {}
    for text in texts or []:
        name, equals, shape = text.partition("=")
        if not equals or name in inputs:
            raise GradgateError(
                f"--input takes a new name and a shape, as 'x=B T C', not {text!r}."
            )
        inputs[name] = shape
    return inputs or None


def _read_limits(flag: str, texts: list[str] | None) -> dict[str, int | list[int]]:
    limits: dict[str, int | list[int]] = {}
    for text in texts or []:
        size, _, numbers = text.partition("=")
        if size in limits:
            raise GradgateError(f"{flag} names {size} twice.")
        try:
            limits[size] = [*map(int, numbers.split(","))] if flag == "--one-of" else int(numbers)
        except ValueError:
            raise GradgateError(
                f"{flag} takes a size and a number, as T=16, not {text!r}."
            ) from None
    return limits


def _find(kernel: str) -> Any:
    from gradgate.parity.check.calling import describe_error

    place, _, name = kernel.rpartition(":")
    if not place or not name:
        raise GradgateError(
            f"Name the kernel as module:function or file.py:function, not {kernel!r}."
        )
    if place.endswith(".py") and not Path(place).is_file():
        raise GradgateError(f"There is no file {place}.")
    try:
        module = _import(place)
    except (Exception, SystemExit) as error:
        raise GradgateError(f"Importing {place} raised {describe_error(error)}") from error
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise GradgateError(f"{place} has no function {name!r}.") from None
    except Exception as error:  # a module may import its members lazily
        raise GradgateError(f"Importing {kernel} raised {describe_error(error)}") from error


@cache
def _import(place: str) -> ModuleType:
    """Import a module or a file, with the current folder and the file's own on the path."""
    sys.path.insert(0, str(Path.cwd()))
    if not place.endswith(".py"):
        return import_module(place)
    path = Path(place).resolve()
    sys.path.insert(0, str(path.parent))
    name = f"checked_{path.stem}" if path.stem in sys.modules else path.stem
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
