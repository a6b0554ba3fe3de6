"""The parts of a byte-level tokenizer.json, and the byte tokenizer as one."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}

# Each byte's letter, for which `tokenizers` has no table. Invisible bytes get those from 256 on.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
LETTERS = [chr(b if b in _VISIBLE else 256 + _INVISIBLE.index(b)) for b in range(256)]


def utf8_pieces(tokens: Iterable[bytes]) -> Iterator[str]:
    """Yield the characters that each token's bytes complete, and then any that is cut off."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    yield from map(decoder.decode, tokens)
    yield decoder.decode(b"", final=True)


def added_token(number: int, text: str, is_special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": text, "special": is_special} | flags


def byte_tokenizer() -> dict[str, Any]:
    """Byte-level BPE without merges."""
    vocabulary = {letter: byte for byte, letter in enumerate(["\0", *LETTERS[1:]])}
    return {
        "version": "1.0",
        "added_tokens": [added_token(0, "\0", is_special=True)],
        "pre_tokenizer": BYTE_LEVEL | {"use_regex": True},
        "decoder": BYTE_LEVEL | {"use_regex": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
