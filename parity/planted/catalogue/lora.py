"""Bugs in the adapters' backward."""

from gradgate.gpu.sources import Edit
from gradgate.parity.planted.bug import Bug, Kind


def _bug(name: str, kind: Kind, old: str, new: str, check: str = "") -> Bug:
    edit = Edit("kernels/lora.cu", old, new)
    return Bug(name, kind, edit, "lora-backward", "lora_backward", check)


BUGS = [
    _bug(
        "lora-first-adapter-only",
        Kind.INDEX,
        "(i64(top) * adapters + adapter) * RANK",
        "i64(top) * adapters * RANK",
        check="lora_backward.db",
    ),
    _bug(
        "lora-first-half-of-b",
        Kind.INDEX,
        "HALF / TILE * half + j",
        "j",
        check="lora_backward.out",
    ),
    _bug(
        "lora-dy-not-turned",
        Kind.TRANSPOSE,
        "shared.dy[half].turned(",
        "shared.dy[half].tile(",
        check="lora_backward.db",
    ),
    _bug(
        "lora-last-strip-dropped",
        Kind.SHORT,
        "own.strips(), m)",
        "1, m)",
        check="lora_backward.out",
    ),
    _bug(
        "lora-db-overwritten",
        Kind.OVERWRITE,
        "store(to, before + ",
        "store(to, ",
        check="lora_backward.db",
    ),
    _bug("lora-rows-past-end", Kind.TAIL, "i < rows && j < columns", "j < columns"),
    _bug(
        "lora-half-barrier",
        Kind.BARRIER,
        "__syncthreads();  // this half has arrived, and the other has been read",
        "",
    ),
]
