"""A mutant: one small mechanical change to a kernel or a header."""

from dataclasses import dataclass

from gradgate.gpu.sources import KERNELS, Edit


class Rewrite(Edit):
    """An edit whose `new` is the whole file."""

    def result(self) -> str:
        return self.new


@dataclass(frozen=True)
class Mutant:
    """Puts `new` for the characters of `file` from `start` to `end`.

    Its `name` is the file and a hash of the change and its line, so edits elsewhere keep it.
    """

    name: str
    kind: str
    file: str
    start: int
    end: int
    new: str

    @property
    def edit(self) -> Edit:
        text = self._text
        return Rewrite(
            f"kernels/{self.file}", text, text[: self.start] + self.new + text[self.end :]
        )

    @property
    def line(self) -> int:
        return self._text.count("\n", 0, self.start) + 1

    @property
    def change(self) -> str:
        """Its line of code, with the change written as «old → new»."""
        text = self._text
        before = text[: self.start].rpartition("\n")[2]
        after = text[self.end :].partition("\n")[0].partition("//")[0]
        return " ".join(f"{before}«{text[self.start : self.end]} → {self.new}»{after}".split())

    @property
    def _text(self) -> str:
        return (KERNELS / self.file).read_text("utf-8")
