"""The optimisers, one a file. Each updates one parameter, given its clipped gradient."""

from gradgate.oracle.optimizers.adamw import adamw_update
from gradgate.oracle.spec.optimizers import AdamW

UPDATES = {AdamW: adamw_update}
