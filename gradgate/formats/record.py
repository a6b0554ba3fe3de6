"""gradgate's metadata inside another tool's file format.

It is flat text by key: the metadata of a PEFT adapter's safetensors, or a member of a `.pth`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_ATTENTION = "gradgate.attention"
_QUANTIZE = "gradgate.quantize"
_BASE_DIGEST = "gradgate.base_digest"
_TEXT = "gradgate.text."


@dataclass(frozen=True)
class Record:
    """The metadata on how a model or an adapter was trained; empty for another tool's file.

    `attention` is RWKV-X's chunk and top_k. An adapter or a state also has the digest of the
    base that it was trained on, and how that was quantised. `texts` are the tokenizer and its
    files, by name.
    """

    attention: tuple[int | None, int | None] = (None, None)
    quantize: str | None = None
    base_digest: str | None = None
    texts: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, metadata: Mapping[str, str]) -> "Record":
        sizes = re.fullmatch(r"(\d{1,9}) (\d{1,9})", metadata.get(_ATTENTION, ""))
        return cls(
            (int(sizes[1]), int(sizes[2])) if sizes else (None, None),
            metadata.get(_QUANTIZE),
            metadata.get(_BASE_DIGEST),
            {key.removeprefix(_TEXT): t for key, t in metadata.items() if key.startswith(_TEXT)},
        )

    @property
    def metadata(self) -> dict[str, str]:
        chunk, top_k = self.attention
        values = {
            _ATTENTION: None if chunk is None else f"{chunk} {top_k}",
            _QUANTIZE: self.quantize,
            _BASE_DIGEST: self.base_digest,
            **{_TEXT + name: text for name, text in self.texts.items()},
        }
        return {key: value for key, value in values.items() if value is not None}
