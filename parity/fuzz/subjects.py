"""Everything that is fuzzed, under the names that saved trials use."""

from dataclasses import dataclass
from functools import partial

from gpu.runtimes.base import Runtime
from oracle.spec.config import Precision
from parity.fuzz import configs, matrix_ops, properties, sequence_ops, token_ops
from parity.fuzz.models import Model
from parity.fuzz.trial import Subject, Trial
from parity.gate import run_case
from parity.layers import layers_of
from parity.results import CaseResult

SUBJECTS: dict[str, Subject] = {
    "wkv": sequence_ops.Wkv(),
    "gated-wkv": sequence_ops.GatedWkv(),
    "attention": sequence_ops.Attention(),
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
    "window": matrix_ops.Window(),
    "sum-strips": matrix_ops.SumStrips(),
    "nf4": matrix_ops.Nf4(),
    "adamw": matrix_ops.Update(),
    "rwkv": Model(configs.rwkv_config),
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
THRICE_AS_OFTEN = ("wkv", "gated-wkv", "attention", "moba", "rwkv", "transformer", "lora")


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


def run_trial(runtime: Runtime, trial: Trial) -> CaseResult:
    return run_case(TrialCase(trial.subject, trial), runtime, trial.precision)
