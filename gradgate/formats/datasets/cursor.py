"""A cursor that streams through a text file of any size, and tracks its line and column."""

import re
from pathlib import Path

from gradgate.formats.row import LONGEST, check_length
from gradgate.formats.text import decoded

_NOT_BLANK = re.compile(r"\S")


class Cursor:
    """A position in a file: `at` in the buffer `text`, and `line` and `column`, both from 1."""

    def __init__(self, path: Path) -> None:
        self._pieces = decoded(path, keeps_bad_bytes=True)
        self.text, self.at = "", 0
        self.line = self.column = 1

    def read_more(self) -> bool:
        """Drop the consumed text and double the rest of the buffer. False at the file's end."""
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
        """Consume the character if it is the next one but for blanks, and return whether it was."""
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
        """Consume the rest of the line, with its newline. `hint` is advice for a long line."""
        while not (end := self.text.find("\n", self.at) + 1):
            check_length(len(self.text) - self.at, hint)
            if not self.read_more():
                return self.take(len(self.text))
        check_length(end - 1 - self.at, hint)
        return self.take(end)
