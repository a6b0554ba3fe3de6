"""Turning a sample's tokens into text as they arrive, up to its first stop."""

from collections import deque
from dataclasses import dataclass
from itertools import repeat

from gradgate.generation.samples import Sample
from gradgate.generation.stops import Stops
from gradgate.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Completion:
    """What a model wrote after a prompt. `stopped` says whether it ended before the token limit.

    `ids` are all the sampled tokens, with the one that ended the text. `logprobs` are the model's
    own for them, before penalties and temperature. `text` is empty if the model has no tokenizer.
    """

    text: str
    ids: list[int]
    logprobs: list[float]
    stopped: bool


class Reader:
    """Reads one sample, and decides where it stops. `pieces` is the text that is certain so far.

    Of a reply, it drops the space that some templates put before it.
    """

    def __init__(
        self, sample: Sample, tokenizer: Tokenizer | None, stops: Stops, is_reply: bool
    ) -> None:
        self.pieces: list[str] = []
        self._sample, self._stops, self._is_reply = sample, stops, is_reply
        self._texts = (*stops.texts, *stops.ends)
        self._held, self._count = "", 0  # text that may begin a stop; the tokens that were read
        self._queue: deque[int | None] = deque()
        ids = iter(self._queue.popleft, None)
        self._decoded = (
            tokenizer.decode(ids, sample.prompt, stops.shown) if tokenizer else repeat("")
        )

    @property
    def completion(self) -> Completion:
        sample = self._sample
        return Completion("".join(self.pieces), sample.ids, sample.logprobs, sample.stopped)

    def read(self) -> None:
        """Take in the sample's new tokens."""
        sample, text = self._sample, self._held
        sample.stopped = False  # the device knows each token's text only out of context
        for token in sample.ids[self._count :]:
            self._count += 1
            if token in self._stops.ids:
                sample.stop_after(self._count)
                text += self._text_of(None)
                if (gap := text[_first_start(text, self._stops.ends) :]).isspace():
                    text = text.removesuffix(gap)  # it stands before the next turn
                break
            text += self._text_of(token)
            if self._texts and (found := [text.index(x) for x in self._texts if x in text]):
                sample.stop_after(self._count)
                text = text[: min(found)]
                break
        if not (sample.left or sample.stopped):
            text += self._text_of(None)
        certain = _first_start(text, self._texts) if sample.left else len(text)
        if piece := text[:certain]:
            is_first = self._is_reply and not self.pieces
            self.pieces.append(piece.removeprefix(" ") if is_first else piece)
        self._held = text[certain:]

    def _text_of(self, token: int | None) -> str:
        """The text that a token completes. None ends the text."""
        self._queue.append(token)
        return next(self._decoded, "")


def _first_start(text: str, stops: tuple[str, ...]) -> int:
    """Where the longest end of the text starts with which one of the stops begins."""
    places = range(max(len(text) - max(map(len, stops), default=0), 0), len(text))
    return next((n for n in places if any(x.startswith(text[n:]) for x in stops)), len(text))
