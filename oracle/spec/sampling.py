"""How a token is drawn from its logits, and when a text ends."""

from dataclasses import dataclass

from gradgate.oracle.spec.arrays import Array

STOPPED = 255  # the state of `Sampling.stops` in which a text has ended
NOT_FINITE = -1  # stands for the token if the logits are not finite


@dataclass(frozen=True, eq=False)
class Sampling:
    """The steps from logits to a token, in this order, which is transformers'.

    Only the first `known` tokens can be drawn, or with 0 all. The logit of a token that is in the
    prompt or has been drawn is divided by `repetition_penalty`, or multiplied if it is negative.
    That of a drawn token then loses `presence_penalty`, and `frequency_penalty` for each time.

    A `temperature` of 0 takes the first of the likeliest tokens. Otherwise it divides the logits.
    Then the `top_k` likeliest tokens are kept, or with 0 all; of those, the likeliest that together
    reach the share `top_p`; of those, the ones at least `min_p` times as likely as the first. Equal
    logits are kept or dropped together.

    `stops` (states,V) of uint8 is an automaton that starts in state 0, and moves with each drawn
    token. The text ends with the token that takes it to STOPPED.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    known: int = 0
    stops: Array | None = None

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)
