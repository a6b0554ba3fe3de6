"""Continuous batching over a decoder's slots, on token ids alone."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice

from gradgate.generation.samples import Sample
from gradgate.generation.window import Window
from gradgate.oracle.spec.decoder import MOST_STEPS, Decoder
from gradgate.oracle.spec.errors import OutOfMemoryError

STEPS = 8  # tokens of a round, between which the device waits for the host
STREAMED_STEPS = 2
_MANY = 32  # rows, from which the host's share shows. Then rounds are longer, unless a sample waits
# Room is reserved for so many tokens of a usual sample, and of the longest. The cache can grow.
_USUAL, _LONGEST = 512, 4096


class Scheduler:
    """Draws samples in a decoder's first `rows` slots. One that ends gives its slot to the next.

    Those slots must be empty, and are left so. If there are more, the last is the spare. It keeps
    tokens for later samples to fork from: a chat's history, or a prompt whose samples still wait.

    `read` is called with each sample that has new tokens, while the device draws the next, or at
    once if the scheduler `streams`. It has the last word on whether the sample has stopped, and it
    sees a sample only once with no tokens `left`.
    """

    def __init__(
        self,
        decoder: Decoder,
        rows: int,
        window: Window,
        samples: Iterable[Sample],
        read: Callable[[Sample], None] = lambda _: None,
        streams: bool = False,
    ) -> None:
        self._decoder, self._rows, self._window = decoder, rows, window
        self._upcoming, self._read, self._streams = iter(samples), read, streams
        self._spare = decoder.slots - 1 if decoder.slots > rows else None
        self._most = rows  # that run at once, which is fewer while memory is short
        self._has_shrunk = False  # the decoder, since the last token was drawn
        self._waiting: deque[Sample] = deque()
        self._running: dict[int, Sample] = {}  # by slot, the oldest first
        self._unread: list[Sample] = []

    def rounds(self) -> Generator[None, None, None]:
        """Draw all the samples, and yield after each round of a few tokens."""
        self._meanwhile()
        self._reserve()
        try:
            while self._waiting or self._running:
                self._admit()
                if self._running:
                    self._draw()
                if self._streams or not (self._running or self._waiting):
                    self._meanwhile()
                    self._release_ended()
                yield
        finally:
            for slot in list(self._running):
                self._release(slot)

    def _reserve(self) -> None:
        def lengths(most: int) -> list[int]:
            return [min(len(x.prompt) + min(x.left, most), size) for x in self._waiting]

        size = self._window.size
        if longest := max(lengths(_LONGEST), default=0):
            self._decoder.reserve(max(sum(lengths(_USUAL)), longest), longest)

    def _meanwhile(self) -> None:
        """The host's work: read the last round's tokens, and take the next samples."""
        unread, self._unread = self._unread, []
        for sample in unread:
            had_ended = not sample.left
            self._read(sample)
            if had_ended and sample.left:
                self._waiting.appendleft(sample)
        self._waiting += islice(self._upcoming, max(self._rows - len(self._waiting), 0))

    def _admit(self) -> None:
        """Give free slots to the samples that wait, as far as memory allows."""
        free = (slot for slot in range(self._rows) if slot not in self._running)
        new: dict[int, Sample] = {}
        while self._waiting and len(self._running) + len(new) < self._most:
            if (sample := self._waiting.popleft()).left:
                new[next(free)] = sample
        if not new:
            return
        self._running |= new
        try:
            self._start(new)
        except OutOfMemoryError as error:
            self._make_room(error, youngest=-(-len(new) // 2))
            self._put_back([slot for slot in new if slot in self._running])

    def _start(self, new: dict[int, Sample]) -> None:
        """Compute these samples' prompts in one call, and each different one only once."""
        decoder = self._decoder
        sources: dict[tuple[int, ...], int] = {}
        feeds, forks = {}, {}
        for slot, sample in new.items():
            ids = self._window.seen(sample)
            if (source := sources.setdefault(tuple(ids), slot)) == slot:
                feeds[slot] = ids[self._fork_spare(slot, ids, sample) :]
            else:
                forks[slot] = source
        decoder.feed(feeds)
        if not self._waiting:
            self._waiting += islice(self._upcoming, 1)
        if self._spare is not None and self._waiting:
            following = tuple(self._window.seen(self._waiting[0]))
            if following in sources:
                forks[self._spare] = sources[following]
        for slot, source in forks.items():
            decoder.fork(source, slot)
        for slot, sample in new.items():
            decoder.begin(slot, sample.key, sample.prompt, sample.ids)

    def _fork_spare(self, slot: int, ids: list[int], sample: Sample) -> int:
        """Start the slot from the spare, if that helps -> how many of the `ids` it then has."""
        decoder, spare = self._decoder, self._spare
        if spare is None:
            return 0
        kept, history = list(decoder.ids(spare)), sample.prompt[: sample.history]
        if kept != ids:
            if not history or ids[: len(history)] != history:  # the window may have moved on
                return 0
            if history[: len(kept)] != kept:
                decoder.clear(spare)
            decoder.feed({spare: history[len(decoder.ids(spare)) :]})
        decoder.fork(spare, slot)
        return len(decoder.ids(slot))

    def _draw(self) -> None:
        steps = STREAMED_STEPS if self._streams else STEPS
        if len(self._running) >= _MANY and not self._waiting:
            steps = MOST_STEPS
        rooms = {slot: self._window.room(sample) for slot, sample in self._running.items()}
        most = {slot: min(x.left, rooms[slot], steps) for slot, x in self._running.items()}
        try:
            drawn, self._has_shrunk = self._decoder.sample(most, self._meanwhile), False
        except OutOfMemoryError as error:
            drawn = {}
            self._make_room(error, youngest=1)
        full = []
        for slot, sample in list(self._running.items()):
            if sample.left and slot in drawn:
                ids, logprobs, sample.stopped = drawn[slot]
                sample.ids += ids
                sample.logprobs += logprobs
                self._unread.append(sample)
                if sample.left and len(ids) == rooms[slot]:
                    full.append(slot)
        self._release_ended()
        self._put_back(full)

    def _release_ended(self) -> None:
        for slot in [slot for slot, sample in self._running.items() if not sample.left]:
            self._release(slot)
            self._most = min(self._most + 1, self._rows)

    def _make_room(self, error: OutOfMemoryError, youngest: int) -> None:
        """Give up the spare, or else put so many of the `youngest` samples back in the queue.

        The last one is tried again without the spare, and without the room that others have had.
        """
        spare, self._spare = self._spare, None
        if spare is not None and self._decoder.ids(spare):
            self._decoder.clear(spare)
        elif len(self._running) > 1:
            self._put_back(list(self._running)[-youngest:])
            self._most = len(self._running)
        elif not self._has_shrunk:
            self._put_back(list(self._running))
            self._decoder.shrink()
            self._most, self._has_shrunk = 1, True
        else:
            [sample] = self._running.values()
            raise OutOfMemoryError(
                f"The cache of one sequence of {len(self._window.seen(sample)):,} tokens does not "
                "fit in the device's memory; give a smaller --window or fewer --tokens."
            ) from error

    def _put_back(self, slots: list[int]) -> None:
        """Queue these slots' samples before all others. They go on where they are."""
        self._waiting.extendleft(map(self._release, reversed(slots)))

    def _release(self, slot: int) -> Sample:
        self._decoder.clear(slot)
        return self._running.pop(slot)
