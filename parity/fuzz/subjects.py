"""Everything that is fuzzed, under the names that saved trials use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.parity.fuzz import (
    configs,
    matrix_ops,
    product_ops,
    properties,
    sequence_ops,
    token_ops,
)
from gradgate.parity.fuzz.dice import Dice
from gradgate.parity.fuzz.models import Model
from gradgate.parity.fuzz.trial import Subject, Trial
from gradgate.parity.gate.run import run_case
from gradgate.parity.gate.variants import Forced, can_run_hopper, needs_hopper
from gradgate.parity.report.layers import layers_of
from gradgate.parity.report.results import CaseResult

SUBJECTS: dict[str, Subject] = {
    "wkv": sequence_ops.Wkv(),
    "gated-wkv": sequence_ops.GatedWkv(),
    "attention": sequence_ops.Attention(),
    "hopper-attention": sequence_ops.HopperAttention(),
    "moba": sequence_ops.Moba(),
    "cached-attention": sequence_ops.CachedAttention(),
    "norm-shift": sequence_ops.NormShift(),
    "rms-norm": token_ops.RmsNorm(),
    "rotary": token_ops.Rotary(),
    "rope-table": token_ops.RopeTable(),
    "swiglu": token_ops.Swiglu(),
    "tanh": token_ops.Activation("tanh"),
    "sigmoid": token_ops.Activation("sigmoid"),
    "squared-relu": token_ops.Activation("squared_relu"),
    "embedding": matrix_ops.Embedding(),
    "cross-entropy": matrix_ops.CrossEntropy(),
    "matmul": matrix_ops.Matmul(),
    "adapted-matmul": product_ops.AdaptedMatmul(),
    "matmul-swiglu": product_ops.MatmulSwiglu(),
    "nf4-matmul": product_ops.Nf4Matmul(),
    "lora-backward": product_ops.LoraBackward(),
    "window": matrix_ops.Window(),
    "sum-strips": matrix_ops.SumStrips(),
    "nf4": matrix_ops.Nf4(),
    "adamw": matrix_ops.Update(),
    "rwkv": Model(configs.rwkv_config),
    "rwkv-tuned": Model(configs.tuned_rwkv_config),
    "transformer": Model(partial(configs.transformer_config, adapted=False)),
    "lora": Model(partial(configs.transformer_config, adapted=True)),
    "future": properties.Future(),
    "other-rows": properties.OtherRows(),
    "packing": properties.Packing(),
    "segments": properties.Segments(),
    "micro-batches": properties.MicroBatches(),
    "everything-selected": properties.EverythingSelected(),
    "zero-adapter": properties.ZeroAdapter(),
}

# These have the most ways to go wrong.
THRICE_AS_OFTEN = (
    "wkv",
    "gated-wkv",
    "attention",
    "moba",
    "rwkv",
    "rwkv-tuned",
    "transformer",
    "lora",
)

ONLY_ON_HOPPER = ("hopper-attention", "adapted-matmul", "matmul-swiglu")
ALSO_ON_HOPPER = ("nf4-matmul", "rwkv", "transformer", "lora", "future", "other-rows")

# On a few, a block takes many tiles and small products are Hopper's. The last is an H200's count.
PROCESSORS = (2, 3, 4, 7, 132)


def draw_trial(name: str, dice: Dice, has_hopper: bool = True) -> Trial:
    """Without `has_hopper` the same dice give the same inputs, for the portable kernels."""
    subject, only = SUBJECTS[name], name in ONLY_ON_HOPPER
    precision: Precision = "fast" if only else dice.choice(subject.precisions)
    inputs = subject.draw(dice)
    if only or name in ALSO_ON_HOPPER:
        hopper = only or (precision == "fast" and dice.choice((False, True, True)) and has_hopper)
        inputs = {**inputs, "hopper": hopper, "processors": dice.choice(PROCESSORS)}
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
    """Those that were `asked` for, which must all run here, or else all that do."""
    absent = () if can_run_hopper(runtime, "fast") else ONLY_ON_HOPPER
    for name in asked:
        if name in absent:
            raise needs_hopper(name, runtime, "fast")
    return [name for name in asked or SUBJECTS if name not in absent]


def trial_case(name: str, trial: Trial, runtime: Runtime) -> Forced:
    hopper = trial.hopper or trial.subject in ONLY_ON_HOPPER
    processors = int(trial.inputs.get("processors", runtime.processors))
    return Forced(TrialCase(name, trial), hopper, processors)


def run_trial(runtime: Runtime, trial: Trial) -> CaseResult:
    return run_case(trial_case(trial.subject, trial, runtime), runtime, trial.precision)
