"""Which of a sample's tokens the model sees."""

import sys
from dataclasses import dataclass

from gradgate.generation.samples import Sample
from gradgate.inference import context_length
from gradgate.models import Source
from gradgate.oracle.spec.layers import Attention


@dataclass(frozen=True)
class Window:
    """At most the last `size` tokens.

    A full window starts again from its later half, so that not every token pays for a pass. One
    that is `exact` moves with every token.
    """

    size: int = sys.maxsize
    exact: bool = False

    def seen(self, sample: Sample) -> list[int]:
        """The tokens from which the sample's next is drawn."""
        return (sample.prompt + sample.ids)[self._start(sample) :]

    def room(self, sample: Sample) -> int:
        """How many tokens can be drawn before the window has to move."""
        length = len(sample.prompt) + len(sample.ids)
        return self.size + 1 - length + (self._start(sample) if length > self.size else 0)

    def _start(self, sample: Sample) -> int:
        first = max(len(sample.prompt) - self.size, 0)
        beyond = max(len(sample.prompt) + len(sample.ids) - first - self.size, 0)
        stride = 1 if self.exact else self.size + 1 - max(self.size // 2, 1)
        return first + -(-beyond // stride) * stride


def window_for(source: Source, size: int | None) -> Window:
    """The window of --window, or else the length that a model with attention was made for.

    A `.pth` states none, so it sees all, as in RWKV's own tools.
    """
    if size:
        return Window(size, exact=source.config.is_recurrent)
    from_a_pth = not source.is_published and source.dtype is not None
    if from_a_pth or not source.config.mixers(Attention):
        return Window()
    return Window(context_length(source))
