"""`gradgate parity`."""

from typing import Annotated

from typer import Exit, Option

from gradgate.backends import open_kernels
from gradgate.cli.options import BackendOption, ChunkOption, PrecisionOption, TopKOption
from gradgate.cli.reports import FAILED, JsonOption, choose, prepare_report, write_report
from oracle.spec.errors import GradgateError
from oracle.spec.transformer import Quantization


def parity(
    case: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this case; may be repeated.")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="SOURCE",
            help="Check this model instead: a Hugging Face folder or name, a .pth file, a "
            "checkpoint or a run's folder.",
        ),
    ] = None,
    adapter: Annotated[
        str | None, Option(metavar="FOLDER", help="Check the model with this PEFT adapter.")
    ] = None,
    quantize: Annotated[
        Quantization | None, Option(help="Hold the model's projections in 4 bits.")
    ] = None,
    chunk: ChunkOption = None,
    top_k: TopKOption = None,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "fast",
    seed: Annotated[int, Option(min=0, help="Draws the weights and the tokens.")] = 0,
    json: JsonOption = None,
) -> None:
    """Hold the kernels to the oracle. Exits 0 if they pass, 1 if not, 2 if it could not run.

    Fast precision passes only if strict does, so it runs both.
    """
    from rich.console import Console

    from gradgate.sources import read_source
    from parity.cases import CASES, case_for_model
    from parity.gate import run_gate

    cases = choose("case", case or ([] if model else list(CASES)), CASES)
    if model:
        source = read_source(model, chunk, top_k, adapter=adapter, quantize=quantize)
        cases.append(case_for_model(source.config, source.weights))
    elif chunk is not None or top_k is not None:
        raise GradgateError("--chunk and --top-k describe a model, so they need --model.")
    elif adapter is not None or quantize is not None:
        raise GradgateError("--adapter and --quantize describe a model, so they need --model.")
    prepare_report(json)
    report = run_gate(open_kernels(backend), cases, [precision], Console(), seed)
    write_report(json, report.as_json())
    if not report.passed:
        raise Exit(FAILED)
