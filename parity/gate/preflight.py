"""The short gate that runs before training, and is remembered once it has passed."""

import contextlib
import gc
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from gradgate.gpu.graph.program import Program
from gradgate.gpu.jobs import recomputed_layers
from gradgate.gpu.ops import nf4_matmul
from gradgate.gpu.ops.lora import RANKS
from gradgate.gpu.runtimes.autotune import cached_choice
from gradgate.gpu.runtimes.base import KernelFault, Runtime
from gradgate.gpu.runtimes.dry import DryRuntime, no_weights
from gradgate.gpu.sampler import VARIANTS
from gradgate.gpu.segments import longest_job, segment_starts
from gradgate.gpu.sources import Variant, cache_folder, digest
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.fp8 import BLOCK as FP8_BLOCK
from gradgate.oracle.spec.layers import DeltaNet
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.nf4 import BLOCK
from gradgate.oracle.spec.optimizers import AdamW, Optimizer
from gradgate.parity.compare.sampling import SOME_TOKENS
from gradgate.parity.gate.cases import gated_precisions
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.run import fault_result, run_case
from gradgate.parity.gate.variants import Case, Forced, InFp8, applies, forced
from gradgate.parity.ops.attention import LONGEST_DENSE
from gradgate.parity.report.results import CaseResult
from gradgate.parity.samples import DOCUMENTS

WHOLE_BLOCKS: dict[str, Any] = {"width": 2 * BLOCK, "ffn_width": 3 * BLOCK}
SMALL_TOKENS = (74, 0, 31)  # whose rows a small model trains, out of its 75


def gate_before_training(
    runtime: Runtime,
    config: ModelConfig,
    precision: Precision,
    shape: tuple[int, int],
    accumulation_steps: int,
    say: Callable[[str], None],
    recompute: bool | int = False,
    other_shapes: Iterable[tuple[int, int]] = (),
    optimizer: type[Optimizer] = AdamW,
) -> None:
    """Checks small models like this one whole, then each op of the run's largest step.

    Its `other_shapes` are checked too, where they take other kernels.
    """
    # Three micro-batches have a first, a middle and a last, so more would launch nothing new.
    shallow, batches = config.shallow(), min(accumulation_steps, 3)
    recompute = _recomputed_alike(config, recompute, shallow)
    shape, *other_shapes = (_few_segments(config, x) for x in (shape, *other_shapes))
    step = LargeCase("this run's step", shallow, *shape, batches, picks=True, recompute=recompute)
    step = replace(
        step, other_shapes=tuple(sorted(set(other_shapes) - {shape})), optimizer=optimizer
    )
    if max(segment_starts(config, T).step for _, T in (shape, *other_shapes)) > LONGEST_DENSE:
        step = replace(step, sampled=SOME_TOKENS)
    run = precision, repr(step), repr(runtime.tunes)
    key = digest(runtime.device, runtime.toolchain, source_digest(), *run)
    receipt = cache_folder("gates") / key
    if _still_holds(receipt):
        say(f"The gate has passed before with these kernels and sizes on {runtime.device}.")
        return

    say(f"Checking the kernels' gradients on {runtime.device} before the first step.")
    programs = step.dry_programs(runtime, precision, [shape, *step.other_shapes])
    cases = cases_wired_like(step, programs)
    if not (cases and _reads_only_4_bits(shallow, programs)):
        cases.insert(0, small_case(shallow, recompute, optimizer))
    in_fp8 = fp8_cases_like(step, programs) if precision == "fp8" else []
    cases += in_fp8
    runs = [(c, p) for c in cases for p in gated_precisions([precision]) if applies(c, runtime, p)]
    variants = {variant for case, p in runs for variant in step_variants(runtime, case, p)}
    variants = variants.union(*(program.variants for program in programs), VARIANTS)
    say(f"Gate   1/{len(runs) + 2}: compiling {len(variants)} kernel variants")
    runtime.load(variants)
    with threadpool_limits(1, "blas"):  # the references already run side by side
        say(f"Gate   2/{len(runs) + 2}: {step.name}, in {precision}")
        sampled = _begun(step, runtime, precision)  # whose references go on meanwhile
        for number, (case, own) in enumerate(runs, 3):
            shown = precision if any(case is x for x in in_fp8) else own
            say(f"Gate   {number}/{len(runs) + 2}: {case.name}, in {shown}")
            _require(run_case(case, runtime, own))
        _require(sampled())
    gc.collect()  # the run needs the cases' memory
    say("The gate passed.")
    with contextlib.suppress(OSError):  # without a cache, the gate just runs again next time
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(json.dumps({key: runtime.choices}), "ascii")


def _begun(step: LargeCase, runtime: Runtime, precision: Precision) -> Callable[[], CaseResult]:
    try:
        return step.begin(*step.prepare(runtime, precision))
    except KernelFault as fault:
        faulted = fault_result(step.name, precision, fault)
        return lambda: faulted
    finally:
        gc.collect()  # so that the small models have its memory


def _require(result: CaseResult) -> None:
    if not result.passed:
        culprit = result.culprit
        cause = f"{culprit.name} is wrong. {culprit}" if culprit else "it checked nothing."
        where = f"{result.name} in {result.precision}"
        raise GradgateError(f"The gate failed on {where}, so nothing was trained: {cause}")


def step_variants(runtime: Runtime, case: Case, precision: Precision) -> set[Variant]:
    """The variants that a step of the case launches, so that all can compile side by side."""
    if isinstance(case, Forced):
        with forced(runtime, case.hopper, case.processors):
            return step_variants(runtime, case.case, precision)
    if isinstance(case, InFp8):
        return step_variants(runtime, case.case, "fp8")
    if not isinstance(case, ModelCase):
        return set()
    engine = case.engine(DryRuntime(runtime), no_weights(case.config), precision)
    return engine.record(longest_job(case.config, (case.B, case.T), "update")).program.variants


def _still_holds(receipt: Path) -> bool:
    """Whether an earlier pass is on record, with the matmul algorithms that are still chosen."""
    try:
        choices = json.loads(receipt.read_text("ascii"))[receipt.name]
        return all(cached_choice(name) == choice for name, choice in choices.items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def small_case_like(config: ModelConfig, optimizer: type[Optimizer] = AdamW) -> ModelCase:
    """`small_case` for a model of any depth, with nothing recomputed."""
    return small_case(config.shallow(), False, optimizer)


def small_case(
    config: ModelConfig, recompute: bool | int, optimizer: type[Optimizer] = AdamW
) -> ModelCase:
    """A small model that is wired like this one, with the head on some of the rows."""
    small = replace(config, lora=_small_lora(config)).miniature()
    recompute, name = _recomputed_alike(config, recompute, small), "a small model like this run's"
    case = ModelCase(name, small, B=2, T=35, ignored=0.6, micro_batches=2, recompute=recompute)
    case = replace(case, optimizer=optimizer)
    if config.mixers(DeltaNet):  # a state must cross chunks and documents
        return replace(case, B=1, T=70, documents=DOCUMENTS[:1])
    if not config.is_recurrent:
        return case
    # A state must cross spans and documents. Adapters and trained states accumulate differently.
    rows: dict[str, Any] = {"B": 3, "T": 139, "documents": DOCUMENTS, "logits_per_slice": 12_000}
    return replace(case, **rows, micro_batches=1 if config.trains_base else 2, rest_calls=0)


def cases_wired_like(step: LargeCase, programs: Sequence[Program]) -> list[Case]:
    """Small models on the matmuls that the step's `programs` take, and `small_case` does not."""
    config, cases = step.config, list[Case]()
    files = {variant.file for program in programs for variant in program.variants}
    small = small_case(config, step.recompute, step.optimizer)
    if "hopper_matmul" in files:  # with more rows than a matmul on 4 bits takes
        T = max(small.T, nf4_matmul.MOST_ROWS // small.B + 3 if config.quantize else 0)
        folded = replace(small, name=f"{small.name}, on Hopper's matmuls", T=T)
        cases.append(Forced(folded, hopper=True))
    whole = {name: size for name, size in WHOLE_BLOCKS.items() if not getattr(config, name) % BLOCK}
    if "nf4_matmul" in files and whole:
        packed, B = replace(small.config, **whole), min(small.B, nf4_matmul.MOST_ROWS // small.T)
        few = replace(small, B=B, documents=small.documents[:B])
        cases.append(replace(few, name=f"{small.name}, on 4 bits", config=packed))
    return cases


def fp8_cases_like(step: LargeCase, programs: Sequence[Program]) -> list[Case]:
    """A small model in fp8. Where the run's widths are whole blocks, so are its own."""
    small = small_case(step.config, step.recompute, step.optimizer)
    whole: dict[str, Any] = {
        name: FP8_BLOCK for name in WHOLE_BLOCKS if not getattr(step.config, name) % FP8_BLOCK
    }
    T = max(small.T, nf4_matmul.MOST_ROWS // small.B + 3 if step.config.quantize else 0)
    case = InFp8(replace(small, config=replace(small.config, **whole), T=T))
    files = {variant.file for program in programs for variant in program.variants}
    return [Forced(case, hopper="hopper_fp8_matmul" in files)]


def _reads_only_4_bits(config: ModelConfig, programs: Sequence[Program]) -> bool:
    """Whether every matmul reads NF4 directly, unlike `small_case`'s, which decode it first."""
    decodes = any(call.name == "nf4_decode" for program in programs for call in program.calls)
    return bool(config.quantize) and not config.unquantized and not decodes


def _small_lora(config: ModelConfig) -> Lora | None:
    if not (lora := config.lora):
        return None
    tokens = SMALL_TOKENS[: len(lora.tokens)]
    return replace(lora, rank=_small_rank(lora.rank), alpha=3, tokens=tokens)


def _small_rank(rank: int) -> int:
    """A rank that takes the same kernels: itself, or one beyond `RANKS` and equal modulo 8."""
    return min(rank, max(RANKS) + 1 + (rank - 1) % 8)


def _recomputed_alike(config: ModelConfig, recompute: bool | int, other: ModelConfig) -> int:
    """How many layers `other` recomputes: none, all, or for any other number all but the last."""
    count = recomputed_layers(config, recompute)
    return count and other.layer_count - (count < config.layer_count)


def _few_segments(config: ModelConfig, shape: tuple[int, int]) -> tuple[int, int]:
    """The shape cut to a first, a middle and the last segment. More would launch nothing new."""
    B, T = shape
    starts = segment_starts(config, T)
    return B, T - starts.step * len(starts[3:])


def source_digest() -> str:
    """A hash of the kernels, their launchers, the oracle and the gate itself."""
    folders = (Path(__file__).parents[2] / name for name in ("gpu", "oracle", "parity"))
    files = (file for folder in folders for file in sorted(folder.rglob("*")))
    sources = (file for file in files if file.suffix in (".py", ".cu", ".cuh", ".h"))
    return digest(*(file.read_text("utf-8") for file in sources))
