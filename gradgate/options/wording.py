"""Rewording errors and warnings for a caller in Python, who typed keywords and not flags."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields

from gradgate.options.base import Options, declaration
from gradgate.oracle.spec.errors import GradgateError

# A whole command, which stays as it is, or else a flag and any word after it.
_COMMAND_OR_FLAG = re.compile(
    r"\bgradgate [a-z]+(?: --[\w-]+(?: \d+)?)+"
    r"|(?<![^\s(])--(?P<no>no-)?(?P<flag>[a-z][a-z-]*)(?![\w/=]|\.\w)"
    r"(?P<rest> (?P<word>\w[\w-]*(?:\.\d+)?))?"
)


@contextmanager
def reworded(reword: Callable[[str], str], warnings_too: bool = True) -> Iterator[None]:
    """Pass the block's `GradgateError` through `reword`, and its warnings once it has ended."""
    caught = None
    catching = warnings.catch_warnings(record=True, action="always")
    try:
        with catching if warnings_too else nullcontext() as caught:
            yield
    except GradgateError as error:
        error.args = (reword(str(error)),)
        raise
    finally:
        for warning in caught or ():
            if warning.category is UserWarning:
                warnings.warn(reword(str(warning.message)), stacklevel=4)
            else:  # a library's, which its filters must still recognise
                warnings.warn_explicit(
                    warning.message, warning.category, warning.filename, warning.lineno
                )


def in_keywords(
    *classes: type[Options], warnings_too: bool = True, **renamed: str
) -> AbstractContextManager[None]:
    """Have messages spell these classes' flags as keywords: `seq_len=2` for `--seq-len 2`."""
    hints = {field.name: field.type for options in classes for field in fields(options)}

    def keyword(found: re.Match[str]) -> str:
        if (name := (found["flag"] or "").replace("-", "_")) not in hints:
            return found[0]
        kind, option = declaration(hints[name])
        name, word, rest = renamed.get(name, name), found["word"] or "", found["rest"] or ""
        if kind is bool:
            return f"{name}={not found['no']}{rest}"
        if kind in (int, float) and word[:1].isdigit():
            return f"{name}={word}"
        return f'{name}="{word}"' if word in option.choices_for(kind) else f"{name}={rest}"

    return reworded(lambda message: _COMMAND_OR_FLAG.sub(keyword, message), warnings_too)
