"""Everything that is fuzzed, under the names that saved trials use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity import ops
from gradgate.parity.fuzz import configs, properties
from gradgate.parity.fuzz.models import Model
from gradgate.parity.fuzz.single_ops import FuzzedOp
from gradgate.parity.fuzz.trial import Subject, Trial
from gradgate.parity.gate.run import run_case
from gradgate.parity.gate.variants import Forced, can_run_hopper, hopper_obstacle
from gradgate.parity.report.layers import layers_of
from gradgate.parity.report.results import CaseResult
from gradgate.parity.spec.strategies import Draw

_MODELS: dict[str, Subject] = {
    "rwkv": Model(configs.rwkv_config),
    "rwkv-tuned": Model(configs.tuned_rwkv_config),
    "transformer": Model(partial(configs.transformer_config, adapted=False)),
    "lora": Model(partial(configs.transformer_config, adapted=True)),
    "fp8-model": Model(configs.any_config, precisions=("fp8",)),
}
_PROPERTIES: dict[str, Subject] = {
    "future": properties.Future(),
    "other-rows": properties.OtherRows(),
    "packing": properties.Packing(),
    "segments": properties.Segments(),
    "micro-batches": properties.MicroBatches(),
    "everything-selected": properties.EverythingSelected(),
    "zero-adapter": properties.ZeroAdapter(),
}
_OPS: dict[str, Subject] = {name: FuzzedOp(op) for name, op in ops.SUBJECTS.items()}
SUBJECTS = ops.by_name([*_OPS.items(), *_MODELS.items(), *_PROPERTIES.items()])

THRICE_AS_OFTEN = [*_MODELS, *(name for name, op in ops.SUBJECTS.items() if op.intricate)]
ONLY_ON_HOPPER = [name for name, op in ops.SUBJECTS.items() if op.hopper == "only"]
ALSO_ON_HOPPER = [name for name, op in ops.SUBJECTS.items() if op.hopper == "also"]
ALSO_ON_HOPPER += ["rwkv", "transformer", "lora", "fp8-model", "future", "other-rows"]
IN_FP8 = [name for name, subject in SUBJECTS.items() if subject.precisions == ("fp8",)]

# On a few, a block takes many tiles and small matmuls are Hopper's. The last is an H200's count.
PROCESSORS = (2, 3, 4, 7, 132)


def draw_trial(name: str, draw: Draw, has_hopper: bool = True) -> Trial:
    """Draws a subject's trial. Without `has_hopper` it has the same inputs, on portable kernels."""
    subject, only = SUBJECTS[name], name in ONLY_ON_HOPPER
    precision: Precision = subject.precisions[-1] if only else draw.choice(subject.precisions)
    inputs = subject.strategy(draw)
    if only or name in ALSO_ON_HOPPER:
        hopper = only or (precision != "strict" and draw.choice((False, True, True)) and has_hopper)
        inputs = {**inputs, "hopper": hopper, "processors": draw.choice(PROCESSORS)}
    return Trial(name, precision, inputs)


@dataclass(frozen=True)
class TrialCase:
    """A trial as a case of the gate. It brings its own inputs, so it needs no seed."""

    name: str
    trial: Trial

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        inputs = self.trial.inputs
        groups = SUBJECTS[self.trial.subject].check(runtime, precision, inputs)
        made = {kind: checks for kind, checks in groups.items() if checks}
        layers = layers_of(inputs["config"]) if "config" in inputs else ()
        return CaseResult(self.name, precision, made, layers)


def subjects_for(runtime: Runtime, asked: Sequence[str] = ()) -> list[str]:
    """The subjects that were `asked` for, which must all run here, or else all that do."""
    absent = [] if can_run_hopper(runtime, "fast") else ONLY_ON_HOPPER
    for name in asked:
        if name in absent:
            raise GradgateError(f"{name} {hopper_obstacle(runtime, 'fast')}.")
        if name in IN_FP8:
            runtime.check_precision("fp8")
    if not runtime.has_fp8:
        absent = absent + IN_FP8
    return [name for name in asked or SUBJECTS if name not in absent]


def trial_case(name: str, trial: Trial, runtime: Runtime) -> Forced:
    hopper = trial.hopper or trial.subject in ONLY_ON_HOPPER
    processors = int(trial.inputs.get("processors", runtime.processors))
    return Forced(TrialCase(name, trial), hopper, processors)


def run_trial(runtime: Runtime, trial: Trial) -> CaseResult:
    return run_case(trial_case(trial.subject, trial, runtime), runtime, trial.precision)
