"""Whether a model takes its data as one stream of tokens or as separate examples."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from gradgate.data.chat.chat import chat_for, read_templates
from gradgate.data.rows.columns import parse_columns
from gradgate.data.rows.files import kind_of
from gradgate.data.rows.reading import first_row
from gradgate.data.tokens.examples import UNCUT, cut_stream, read_examples
from gradgate.data.tokens.tokenising import ConversationError, name_of
from gradgate.formats.huggingface.tokenizer_config import (
    LEARNT_FALLBACK,
    with_stop_ids,
    with_templates,
)
from gradgate.formats.long_array import LongArray
from gradgate.inference import DEFAULT_SEQ_LEN, row_length, stated_context
from gradgate.models import Source
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.batches.corpus import read_stream
from gradgate.training.batches.example_set import ExampleSet
from gradgate.training.planning.sizing import following_the_data

# Some templates write today's date, which would change a run's data overnight. This one is what
# Llama 3's write when they have no clock.
TODAY = datetime(2024, 7, 26)


class Stream(NamedTuple):
    """Tokens end to end, with the length of the rows to cut from them."""

    tokens: LongArray
    seq_len: int
    name: str


class Reader:
    """Reads data files for one model. `template` and the three after it are the options.

    `usual_length` is that of a row of examples, unless one of them needs more.
    """

    def __init__(
        self,
        source: Source,
        tokenizer: Tokenizer,
        template: Path | None = None,
        columns: str | None = None,
        pack: bool | None = None,
        skip_bad_rows: bool = False,
        checks_tokenizer: bool = True,
    ) -> None:
        self.config, self.tokenizer = source.config, tokenizer
        self.vocab_size = source.config.vocab_size
        preset = None if source.checkpoint else source.seq_len
        self.usual_length = max(preset or 0, DEFAULT_SEQ_LEN)
        self.chat = chat_for(source, tokenizer, template)
        self._source, self._template = source, template
        self._skips, self._checks_tokenizer = skip_bad_rows, checks_tokenizer
        self._columns = parse_columns(columns)
        has_state = source.config.has_state
        if pack and has_state:
            raise GradgateError(
                "--pack does not go with a learnt starting state, which only a row's first "
                "example would start from."
            )
        self._packs = pack is not False and not has_state

    def read(self, files: Sequence[Path], seq_len: int | None) -> Stream | ExampleSet:
        """Read training data, or with no files Python's manual. Useless options are refused.

        Without `seq_len`, examples are cut only where the model or a long document calls for it.
        """
        if self._columns and "rows" not in map(kind_of, files):
            raise GradgateError("--columns names the parts of rows, but the data has no rows.")
        data = self._read(files, seq_len)
        if self._template and isinstance(data, Stream):
            raise GradgateError("--chat-template renders conversations, but the data is only text.")
        return data

    def read_held_out(self, files: Sequence[Path], seq_len: int | None) -> Stream | ExampleSet:
        """Read held-out data, which may have no use for options that the training data needs."""
        return self._read(files, seq_len)

    def as_examples(self, data: Stream | ExampleSet) -> ExampleSet:
        if isinstance(data, ExampleSet):
            return data
        return ExampleSet(cut_stream(*data), self.vocab_size, data.seq_len)

    def model_files_after(self, data: ExampleSet) -> Mapping[str, str]:
        """The tokenizer and config files, as they should be after training on these examples."""
        files, has_conversation = self._source.model_files, data.examples.has_conversation
        if self._template and "default" in (templates := read_templates(self._template)):
            files = with_templates(files, templates)
        elif has_conversation and not self.chat.is_own:
            files = {**files, LEARNT_FALLBACK: self.chat.fallback}
        if has_conversation and self.chat.stop_ids != self.tokenizer.stop_ids:
            files = with_stop_ids(files, sorted(self.chat.stop_ids))
        return files

    def _read(self, files: Sequence[Path], seq_len: int | None) -> Stream | ExampleSet:
        """Read text and token files as a stream, and an unpublished model's `text` rows too."""
        others = [path for path in files if kind_of(path) != "rows"]
        if others or not files or not self._source.is_published:
            try:
                self._check_first_rows([path for path in files if kind_of(path) == "rows"])
                tokens = read_stream(
                    files,
                    self.tokenizer,
                    self.vocab_size,
                    self._columns,
                    self._skips,
                    self._checks_tokenizer,
                )
                return Stream(tokens, seq_len or row_length(self._source), name_of(files))
            except ConversationError as found:
                if others:
                    raise GradgateError(
                        f"{found.path} holds conversations, which cannot join the stream of "
                        f'{others[0]}; train on them in turn, or give the text as "text" rows.'
                    ) from None
        most = seq_len or min(stated_context(self._source) or UNCUT, UNCUT)
        examples = read_examples(
            files, self.tokenizer, self.chat, most, self._columns, TODAY, self._skips
        )
        data = ExampleSet(examples, self.vocab_size, most, self._packs)
        return data if seq_len else following_the_data(data, self.usual_length)

    def _check_first_rows(self, files: Sequence[Path]) -> None:
        """Detect conversations early, so that most are not tokenised as a stream in vain."""
        for path in files:
            if not isinstance(first_row(path, self._columns, self._skips), str | None):
                raise ConversationError(path)
