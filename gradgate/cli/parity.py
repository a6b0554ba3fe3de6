"""`gradgate parity`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from gradgate.backends import open_kernels
from gradgate.cli.reports import (
    FAILED,
    HtmlOption,
    JsonOption,
    choose,
    prepare_report,
    write_page,
    write_report,
)
from gradgate.options.shared import (
    FILES,
    MODELS,
    AdapterOption,
    BackendOption,
    ChunkOption,
    PrecisionOption,
    QuantizeOption,
    RevisionOption,
    TopKOption,
)
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import printable


def parity(
    case: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Run only this case, planted bug or file's mutants; may be repeated.",
        ),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="SOURCE", help=f"Check this model instead: {MODELS}.")
    ] = None,
    data: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help=f"{FILES} whose first row --model gets, in every layer."),
    ] = None,
    seq_len: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The most tokens in that row. Default: train's."),
    ] = None,
    revision: RevisionOption = None,
    adapter: AdapterOption = None,
    quantize: QuantizeOption = None,
    chunk: ChunkOption = None,
    top_k: TopKOption = None,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "fast",
    seed: Annotated[
        int, Option(metavar="N", min=0, help="Decides the random weights and tokens, or mutants.")
    ] = 0,
    planted: Annotated[
        bool, Option("--planted", help="Plant bugs, and show that the gate catches each.")
    ] = False,
    mutants: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Run the emulated gate on N randomly mutated kernels."),
    ] = None,
    replay: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="Run a case that fuzz or an audit saved instead; may be repeated."
        ),
    ] = None,
    json: JsonOption = None,
    html: HtmlOption = None,
) -> None:
    """Check the kernels' gradients against the NumPy oracle.

    This is the gate. Fast precision passes only if strict does, so it runs both, and the cases of
    FP8. --precision fp8 also runs every whole model in that. Exits 0 if the kernels pass, 1 if not,
    2 if it could not run.
    """
    from rich.console import Console

    if not model and (chunk is not None or top_k is not None):
        raise GradgateError("--chunk and --top-k describe a model, so they need --model.")
    if not model and (adapter is not None or quantize is not None):
        raise GradgateError("--adapter and --quantize describe a model, so they need --model.")
    if not model and revision is not None:
        raise GradgateError("--revision describes a model, so it needs --model.")
    if data and not model:
        raise GradgateError("--data is for a model's own tokens, so it needs --model.")
    if seq_len and not data:
        raise GradgateError("--seq-len cuts the row of --data, so it needs --data.")
    others = {"--model": model, "--precision": precision != "fast", "--seed": seed}
    if mutants:
        unused = {"--planted": planted, "--replay": replay, "--html": html, "--seed": False}
        _refuse("--mutants", others | unused | {"--backend cuda": backend == "cuda"})
    if planted:
        _refuse("--planted", others | {"--replay": replay, "--html": html})
    if replay:
        _refuse("--replay", others | {"--case": case})
    prepare_report(json, html)

    if mutants:
        from gradgate.parity.mutants import run_mutants

        tried = run_mutants(mutants, seed, Console(), case or ())
        write_report(json, tried.as_json())
        raise Exit(0 if tried.passed else FAILED)
    if planted:
        from gradgate.parity.planted import run_planted

        found = run_planted(backend, Console(), case or ())
        write_report(json, found.as_json())
        raise Exit(0 if found.passed else FAILED)
    if replay:
        from gradgate.formats.native.cases import read_case
        from gradgate.parity.replaying import replay_cases

        saved = {printable(str(path)): read_case(path) for path in replay}
        report = replay_cases(open_kernels(backend, guarded=True), saved, Console())
    else:
        from gradgate.models import read_source
        from gradgate.parity.gate.cases import (
            CASES,
            case_for_model,
            gated_precisions,
            with_models_in_fp8,
        )
        from gradgate.parity.gate.run import run_gate
        from gradgate.parity.gate.variants import require

        cases = choose("case", case or ([] if model else list(CASES)), CASES)
        # The kernels must be right on any weights, whatever the adapter was trained on.
        held: dict[str, Any] = {"adapter": adapter, "quantize": quantize, "revision": revision}
        held |= {"chunk": chunk, "top_k": top_k, "allow_other_base": True}
        if data:
            from gradgate.training.config import TrainConfig
            from gradgate.training.planning.real_case import real_case

            cases.append(real_case(TrainConfig(model=model, data=data, seq_len=seq_len, **held)))
        elif model:
            source = read_source(model, **held)
            cases.append(case_for_model(source.config, source.weights))
        runtime = open_kernels(backend)
        runtime.check_precision(precision)
        for name in case or ():
            require(CASES[name], runtime, gated_precisions([precision]))
        if precision == "fp8":
            cases = with_models_in_fp8(cases)
        report = run_gate(runtime, cases, [precision], Console(), seed)
    write_report(json, report.as_json())
    write_page(html, f"The gate, {report.runtime.device}", report.cases)
    if not report.passed:
        raise Exit(FAILED)


def _refuse(flag: str, others: Mapping[str, object]) -> None:
    for other, given in others.items():
        if given:
            raise GradgateError(f"{flag} brings its own cases, so it does not take {other}.")
