"""A place in a text file of any size, with only the row around it in memory."""

import re
from pathlib import Path

from gradgate.formats.row import LONGEST, check_length
from gradgate.formats.text import decoded

_NOT_BLANK = re.compile(r"\S")


class Cursor:
    """It stands at `text[at]`, which is in this `line` and `column` of the file, both from 1."""

    def __init__(self, path: Path) -> None:
        self._pieces = decoded(path, keeps_bad_bytes=True)
        self.text, self.at = "", 0
        self.line = self.column = 1

    def read_more(self) -> bool:
        """Drop what lies behind and double what lies ahead, or say that the file has no more."""
        ahead, size = [self.text[self.at :]], 0
        wanted = max(min(len(ahead[0]), LONGEST - len(ahead[0])), 0)  # not far past a row's limit
        while size <= wanted and (piece := next(self._pieces, "")):
            ahead.append(piece)
            size += len(piece)
        self.text, self.at = "".join(ahead), 0
        return size > 0

    def take(self, end: int) -> str:
        """Move up to `text[end]`, and return what was passed."""
        taken, self.at = self.text[self.at : end], end
        newlines = taken.count("\n")
        self.line += newlines
        self.column = len(taken) - taken.rfind("\n") if newlines else self.column + len(taken)
        return taken

    def peek(self) -> str:
        """Move to the next character that is not blank. The end of the file is ""."""
        while not (found := _NOT_BLANK.search(self.text, self.at)):
            self.take(len(self.text))
            if not self.read_more():
                return ""
        self.take(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        """Move past it if it comes next, blanks aside, and say whether it did."""
        if self.peek() != character:
            return False
        self.take(self.at + 1)
        return True

    def drop_line(self) -> None:
        """Move past the rest of a line of any length."""
        while not (end := self.text.find("\n", self.at) + 1):
            self.take(len(self.text))
            if not self.read_more():
                return
        self.take(end)

    def take_line(self, hint: str) -> str:
        """The rest of the line with its newline, or "". `hint` is for a line that is too long."""
        while not (end := self.text.find("\n", self.at) + 1):
            check_length(len(self.text) - self.at, hint)
            if not self.read_more():
                return self.take(len(self.text))
        check_length(end - 1 - self.at, hint)
        return self.take(end)
