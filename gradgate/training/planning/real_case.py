"""The gate's case for a model on its own data: the first row that a run would train on."""

from dataclasses import replace

from gradgate.models.memory import oracle_has_room
from gradgate.parity.audit.cases import RealCase
from gradgate.terminal import note
from gradgate.training.config import TrainConfig
from gradgate.training.planning.plan import plan_run

WHOLE_TOKENS = 256  # of that row, on which the oracle computes the whole model


def real_case(options: TrainConfig) -> RealCase:
    plan = plan_run(replace(options, batch_size=1))
    batch, *_ = plan.data.without_padding().training.batches_at(1, plan.settings)
    whole = batch.columns(0, WHOLE_TOKENS)
    if not whole.trained:  # it is all prompt
        whole = replace(whole, targets=batch.input_ids[:, 1 : WHOLE_TOKENS + 1])
    if not (fits := oracle_has_room(plan.config, "strict", whole.shape)):
        note("This machine cannot hold the whole model in float64, so only its ops are checked.")
    return RealCase("model", plan.config, plan.starting_weights(), batch, whole if fits else None)
