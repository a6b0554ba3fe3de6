"""Whether a model takes its data as one stream of tokens or as separate examples."""

import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from gradgate.data.chat import chat_for, read_templates
from gradgate.data.columns import parse_columns
from gradgate.data.examples import cut_stream, read_examples
from gradgate.data.files import kind_of
from gradgate.data.rows import read_rows
from gradgate.data.tokenising import ConversationError, name_of
from gradgate.formats.long_array import LongArray
from gradgate.formats.tokenizer_config import LEARNT_FALLBACK, TEMPLATE
from gradgate.inference import row_length
from gradgate.sources import Source
from gradgate.tokenizer import Tokenizer
from gradgate.training.corpus import read_stream
from gradgate.training.example_set import ExampleSet
from gradgate.training.presets import DEFAULT_SEQ_LEN
from oracle.spec.config import RwkvConfig
from oracle.spec.errors import GradgateError

# Some templates write today's date, which would change a run's data overnight. This one is what
# Llama 3's write when they have no clock.
TODAY = datetime(2024, 7, 26)


class Stream(NamedTuple):
    tokens: LongArray
    seq_len: int
    name: str


class Reader:
    """How a model takes its data. `template`, `columns` and `pack` are the flags' values."""

    def __init__(
        self,
        source: Source,
        tokenizer: Tokenizer,
        template: Path | None = None,
        columns: str | None = None,
        pack: bool | None = None,
    ) -> None:
        self.vocab_size = source.config.vocab_size
        self.chat = chat_for(source, tokenizer, template)
        self._source, self._tokenizer, self._template = source, tokenizer, template
        self._columns = parse_columns(columns)
        has_state = isinstance(source.config, RwkvConfig) and source.config.has_state
        if pack and has_state:
            raise GradgateError(
                "--pack does not go with a learnt starting state, which only a row's first "
                "example would start from."
            )
        self._packs = pack is not False and not has_state

    def read(self, files: Sequence[Path], seq_len: int | None) -> Stream | ExampleSet:
        """No files means Python's manual. A flag that this data has no use for is an error."""
        if self._columns and "rows" not in map(kind_of, files):
            raise GradgateError("--columns names the parts of rows, but the data has no rows.")
        data = self._read(files, seq_len)
        if self._template and isinstance(data, Stream):
            raise GradgateError("--chat-template renders conversations, but the data is only text.")
        return data

    def scored(self, files: Sequence[Path], seq_len: int) -> ExampleSet:
        """Held-out data, which may be of another kind than what is trained on."""
        return self.as_examples(self._read(files, seq_len))

    def as_examples(self, data: Stream | ExampleSet) -> ExampleSet:
        if isinstance(data, ExampleSet):
            return data
        return ExampleSet(cut_stream(*data), self.vocab_size, data.seq_len)

    def companions_after(self, data: ExampleSet) -> Mapping[str, str]:
        """The source's, as they should be once it has been trained on these examples."""
        companions = self._source.companions
        if self._template and (text := read_templates(self._template).get("default")):
            return {**companions, TEMPLATE: text}
        if data.examples.has_conversation and not self.chat.is_own:
            return {**companions, LEARNT_FALLBACK: self.chat.fallback}
        return companions

    def _read(self, files: Sequence[Path], seq_len: int | None) -> Stream | ExampleSet:
        """Text and token files are a stream. So are `text` rows, unless the model is published."""
        others = [path for path in files if kind_of(path) != "rows"]
        if others or not files or not self._source.is_published:
            try:
                self._check_first_rows([path for path in files if kind_of(path) == "rows"])
                tokens = read_stream(files, self._tokenizer, self.vocab_size, self._columns)
                return Stream(tokens, seq_len or row_length(self._source), name_of(files))
            except ConversationError as found:
                if others:
                    raise GradgateError(
                        f"{found.path} holds conversations, which cannot join the stream of "
                        f'{others[0]}; train on them in turn, or give the text as "text" rows.'
                    ) from None
        seq_len = seq_len or max(row_length(self._source), DEFAULT_SEQ_LEN)
        examples = read_examples(files, self._tokenizer, self.chat, seq_len, self._columns, TODAY)
        return ExampleSet(examples, self.vocab_size, seq_len, self._packs)

    def _check_first_rows(self, files: Sequence[Path]) -> None:
        """This spares most data from being tokenised as a stream in vain."""
        with warnings.catch_warnings(action="ignore"):  # tokenising gives them
            for path in files:
                if not isinstance(next(read_rows(path, self._columns))[1], str):
                    raise ConversationError(path)
