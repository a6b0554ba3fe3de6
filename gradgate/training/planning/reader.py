"""Whether a model takes its data as one stream of tokens or as separate examples."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from gradgate.data.chat.chat import chat_for, read_templates
from gradgate.data.rows.columns import parse_columns
from gradgate.data.rows.files import kind_of
from gradgate.data.rows.reading import first_row
from gradgate.data.tokens.examples import UNCUT, Examples, cut_examples, cut_stream, read_examples
from gradgate.data.tokens.tokenising import ConversationError, name_of
from gradgate.formats.huggingface.tokenizer_config import (
    LEARNT_FALLBACK,
    with_stop_ids,
    with_templates,
)
from gradgate.formats.long_array import LongArray
from gradgate.formats.row import RowError, check_encodable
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


Sources = list[Stream] | list[Examples]


class Reader:
    """Reads data files for one model. `template`, the three after it and `system` are the options.

    `default_system` stands in for `system`, but the data need have no use for it.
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
        system: str | None = None,
        default_system: str | None = None,
    ) -> None:
        self.config, self.tokenizer = source.config, tokenizer
        self.vocab_size = source.config.vocab_size
        preset = None if source.checkpoint else source.seq_len
        self.usual_length = max(preset or 0, DEFAULT_SEQ_LEN)
        self.chat = chat_for(source, tokenizer, template)
        self._source, self._template = source, template
        self._skips, self._checks_tokenizer = skip_bad_rows, checks_tokenizer
        self._columns = parse_columns(columns)
        self._system = default_system if system is None else system
        self._needs_conversations = system is not None
        try:
            check_encodable(system, "--system")
        except RowError:
            raise GradgateError("--system is not valid UTF-8.") from None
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
        [data] = self.read_sources([files], seq_len)
        return data if isinstance(data, Stream) else self.laid_out(data, seq_len)

    def read_sources(self, sources: Sequence[Sequence[Path]], seq_len: int | None) -> Sources:
        """Read each source's files by themselves, but all as streams or all as examples."""
        if self._columns and "rows" not in (kind_of(path) for files in sources for path in files):
            raise GradgateError("--columns names the parts of rows, but the data has no rows.")
        read = self._read(sources, seq_len)
        if self._template and isinstance(read[0], Stream):
            raise GradgateError("--chat-template renders conversations, but the data is only text.")
        chats = any(isinstance(data, Examples) and data.has_conversation for data in read)
        if self._needs_conversations and not chats:
            raise GradgateError("--system is for conversations, but the data has none.")
        return read

    def read_held_out(self, files: Sequence[Path], seq_len: int | None) -> Stream | ExampleSet:
        """Read held-out data, which may have no use for options that the training data needs."""
        [data] = self._read([files], seq_len)
        return data if isinstance(data, Stream) else self.laid_out(data, seq_len)

    def cut(self, marked: LongArray, seq_len: int | None, name: str) -> Examples:
        """Index marked tokens as examples, cut as those that are read from files are."""
        return cut_examples(marked, self._longest(seq_len), name)

    def laid_out(self, examples: Examples, seq_len: int | None) -> ExampleSet:
        """Put examples that were cut for this `seq_len` into rows."""
        data = ExampleSet(examples, self.vocab_size, self._longest(seq_len), self._packs)
        return data if seq_len else following_the_data(data, self.usual_length)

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

    def _read(self, sources: Sequence[Sequence[Path]], seq_len: int | None) -> Sources:
        """Read text and token files as streams, and an unpublished model's `text` rows too."""
        paths = [path for files in sources for path in files]
        others = [path for path in paths if kind_of(path) != "rows"]
        if others or not paths or not self._source.is_published:
            try:
                self._check_first_rows([path for path in paths if kind_of(path) == "rows"])
                return [self._stream(files, seq_len) for files in sources]
            except ConversationError as found:
                if others:
                    raise GradgateError(
                        f"{found.path} holds {found.held}, which cannot join the stream of "
                        f'{others[0]}; train on them in turn, or give the text as "text" rows.'
                    ) from None
        how = self._longest(seq_len), self._columns, TODAY, self._skips, self._system
        return [read_examples(files, self.tokenizer, self.chat, *how) for files in sources]

    def _stream(self, files: Sequence[Path], seq_len: int | None) -> Stream:
        how = self._columns, self._skips, self._checks_tokenizer
        tokens = read_stream(files, self.tokenizer, self.vocab_size, *how)
        return Stream(tokens, seq_len or row_length(self._source), name_of(files))

    def _longest(self, seq_len: int | None) -> int:
        return seq_len or min(stated_context(self._source) or UNCUT, UNCUT)

    def _check_first_rows(self, files: Sequence[Path]) -> None:
        """Detect conversations early, so that most are not tokenised as a stream in vain."""
        for path in files:
            row = first_row(path, self._columns, self._skips)
            if not isinstance(row, str | None):
                raise ConversationError(path, row)
