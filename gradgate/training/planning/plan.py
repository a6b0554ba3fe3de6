"""From what the user asked for to a run that is known to be possible."""

import math
from dataclasses import dataclass, field, replace

from gradgate.formats.weights import LazyWeights
from gradgate.models import Source
from gradgate.models.initialization import initial_weights
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.batches.dropout import with_dropout_keys
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.config import TrainConfig
from gradgate.training.identity import Identity, identity_of
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.data_plan import RunData, plan_data
from gradgate.training.planning.model_plan import plan_model
from gradgate.training.planning.token_rows import with_rows_for
from gradgate.training.settings import Settings

LONGEST_WARMUP = 100


@dataclass(frozen=True)
class Plan:
    """A run's model, data and settings, all checked.

    `source` lacks the weights that the run is to draw: a new adapter's, or all of a preset's.
    If it is the run's own checkpoint, `began` has the identity's digests of what it stands in for.
    """

    source: Source
    tokenizer: Tokenizer
    data: RunData
    settings: Settings
    recompute: bool = False
    memory_limit: float | None = None  # GiB
    began: Identity = field(default_factory=dict)

    @property
    def config(self) -> ModelConfig:
        return self.source.config

    def identity(self, precision: Precision) -> Identity:
        others = {"precision": precision, **self.data.identity}
        return {**identity_of(self.source, self.tokenizer, self.settings, others), **self.began}

    def batches_at(self, step: int, settings: Settings) -> list[Batch]:
        """A step's micro-batches, under these settings as they were dealt to the ranks."""
        batches = self.data.training.batches_at(step, settings)
        if not self.config.dropout:
            return batches
        return [with_dropout_keys(batch, settings.seed, step) for batch in batches]

    def starting_weights(self) -> StoredWeights:
        """The stored weights and the newly drawn ones. Drawing is slow, so it is done last."""
        stored = self.source.weights
        if trainable_table(self.config).keys() <= set(stored):
            return stored
        return LazyWeights.joined(stored, initial_weights(self.config, self.settings.seed))


def plan_run(
    options: TrainConfig, capacity: Capacity | None = None, saved: Identity | None = None
) -> Plan:
    """Check the options against the model and the data. `saved` is a resumed run's identity."""
    resumed = saved is not None
    source, tokenizer, defaults = plan_model(options, resumed)
    data, chosen = plan_data(options, source, tokenizer, defaults, capacity, resumed)
    source = replace(source, model_files=data.model_files)
    earlier = saved.get("model lora tokens", ()) if saved else None
    source = with_rows_for(source, tokenizer, data, options.train_tokens, earlier)

    has_steps = options.model is None or "steps" in source.config.tuning_defaults
    sized_by_data = not has_steps or isinstance(data.training, ExampleSet)
    if options.epochs or (sized_by_data and not options.steps):
        steps = (options.epochs or 1) * data.training.steps_per_epoch(chosen)
        chosen = replace(chosen, steps=max(math.ceil(round(steps, 6)), 1))
    if sized_by_data and options.warmup_steps is None:
        # No constant rate depends on the run's length, so such a run can be extended exactly.
        longest = 0 if chosen.schedule == "constant" else LONGEST_WARMUP
        chosen = replace(chosen, warmup_steps=min(chosen.steps // 20, longest))
    return Plan(source, tokenizer, data, chosen, options.recompute, options.memory_limit)
