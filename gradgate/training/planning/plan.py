"""From what the user asked for to a run that is known to be possible."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradgate.formats.weights import LazyWeights
from gradgate.models import Source
from gradgate.models.initialization import initial_weights
from gradgate.oracle.spec.config import ModelConfig, RwkvConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.planning.data_plan import DataFlags, RunData, plan_data
from gradgate.training.planning.model_plan import ModelFlags, plan_model
from gradgate.training.planning.token_rows import with_rows_for
from gradgate.training.settings import Settings

LONGEST_WARMUP = 100


@dataclass(frozen=True)
class Plan:
    """`source` lacks the weights that the run is to draw: a new adapter's, or a preset's all.

    If it is the run's own checkpoint, `began` has the identity's digests of what it stands in for.
    """

    source: Source
    tokenizer: Tokenizer
    data: RunData
    settings: Settings
    recompute: bool = False
    memory_limit: float | None = None  # GiB
    began: Mapping[str, Any] = field(default_factory=dict)

    @property
    def config(self) -> ModelConfig:
        return self.source.config

    def starting_weights(self) -> StoredWeights:
        """Drawing new weights can take a while, so it waits until everything else is checked."""
        stored = self.source.weights
        if trainable_table(self.config).keys() <= set(stored):
            return stored
        return LazyWeights.joined(stored, initial_weights(self.config, self.settings.seed))


def plan_run(model: ModelFlags, flags: DataFlags, settings: Mapping[str, Any]) -> Plan:
    """`settings` that are None keep their default."""
    given = {name: value for name, value in settings.items() if value is not None}
    _check_epochs(flags, given)
    source, tokenizer, defaults = plan_model(model)
    data, chosen = plan_data(flags, source, tokenizer, defaults, given)
    source = with_rows_for(replace(source, companions=data.companions), tokenizer, data, model)

    tunes_transformer = model.model is not None and not isinstance(source.config, RwkvConfig)
    sized_by_data = tunes_transformer or isinstance(data.training, ExampleSet)
    if flags.epochs is not None or (sized_by_data and "steps" not in given):
        steps = (flags.epochs or 1) * data.training.steps_per_epoch(chosen)
        chosen = replace(chosen, steps=max(math.ceil(round(steps, 6)), 1))
    if sized_by_data and "warmup_steps" not in given:
        chosen = replace(chosen, warmup_steps=min(chosen.steps // 20, LONGEST_WARMUP))
    return Plan(source, tokenizer, data, chosen, model.recompute, model.memory_limit)


def _check_epochs(flags: DataFlags, given: Mapping[str, Any]) -> None:
    if flags.epochs is not None and "steps" in given:
        raise GradgateError("Give either --steps or --epochs, not both.")
    if flags.epochs is not None and not 0 < flags.epochs <= 1e9:
        raise GradgateError(f"--epochs must be above 0 and at most 1e9, not {flags.epochs}.")
