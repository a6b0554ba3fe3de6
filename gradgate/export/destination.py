"""Files and folders that appear only once they are whole, and never in place of others."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gradgate.files import trying_to
from gradgate.oracle.spec.errors import GradgateError


@contextmanager
def new_file(path: Path, beside: Mapping[Path, str]) -> Iterator[Path]:
    """Yield a temporary path to write to, which then becomes `path`.

    The texts `beside` it appear with it, or none does. Each replaces one of an earlier export that
    nobody has edited, so that deleting the model is enough to export again.
    """
    with trying_to(f"write {path}"):
        _refuse_taken(path)
        for target in beside:
            if not _is_unedited(target):
                _refuse_taken(target)
        with _staging(path.parent, path.name) as staged, ExitStack() as undo:
            yield staged / path.name
            for target, text in beside.items():
                content = text.encode(errors="surrogateescape")
                (staged / target.name).write_bytes(content + _last_line(target, content))
            _flush(staged)
            for target in (*beside, path):
                if target != path and _is_unedited(target):
                    target.unlink()
                _move(staged / target.name, target)
                undo.callback(target.unlink)
            undo.pop_all()


@contextmanager
def new_folder(path: Path, last: str) -> Iterator[Path]:
    """Yield a folder to fill.

    An empty one that is already there may be a mount point or someone's working directory. So it
    stays, and its files move in one by one, ending with the `last`, without which it is no model.
    """
    with trying_to(f"write {path}"):
        empty = path.is_dir() and not any(path.iterdir())
        if not empty:
            _refuse_taken(path)
        with _staging(path if empty else path.parent, path.name) as staged:
            yield staged
            _flush(staged)
            if empty:
                for file in sorted(staged.iterdir(), key=lambda file: file.name == last):
                    _move(file, path / file.name)
            else:
                staged.rename(path)  # which replaces neither a file nor a folder with files


def _last_line(path: Path, content: bytes) -> bytes:
    """A comment with the digest of the text before it."""
    mark = f"Written by gradgate: {hashlib.sha256(content).hexdigest()[:16]}"
    return (f"<!-- {mark} -->\n" if path.suffix == ".md" else f"# {mark}\n").encode()


def _is_unedited(path: Path) -> bool:
    *lines, last = (path.is_file() and path.read_bytes().splitlines(keepends=True)) or [b""]
    return last == _last_line(path, b"".join(lines))


def _refuse_taken(path: Path) -> None:
    if os.path.lexists(path):
        raise GradgateError(f"{path} already exists; choose another --out.")


@contextmanager
def _staging(parent: Path, name: str) -> Iterator[Path]:
    staged = parent / f"{name}.{secrets.token_hex(4)}.unfinished"
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _flush(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _move(source: Path, target: Path) -> None:
    target.touch(exist_ok=False)  # fails if the name was taken meanwhile
    source.replace(target)
