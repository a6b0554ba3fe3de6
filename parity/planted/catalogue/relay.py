"""Bugs in how WKV's blocks are ordered, and hand the state on.

A GPU would wait for ever for a turn that does not come, so only the emulator runs those.
"""

from gradgate.gpu.sources import Edit
from gradgate.parity.planted.bug import Bug, Kind

BUGS = [
    Bug(
        "baton-halves-exchanged",
        Kind.INDEX,
        Edit(
            "kernels/wkv_scan.cuh",
            "e < 4 ? left[e] : right[e - 4]",
            "e < 4 ? right[e] : left[e - 4]",
        ),
        "wkv7-aligned",
        "wkv_forward",
    ),
    Bug(
        "baton-of-first-head",
        Kind.ALIAS,
        Edit("kernels/wkv_scan.cuh", "batons + rows(span) +", "batons + rows(span) % (N * N) +"),
        "wkv7-aligned",
        "wkv_forward",
    ),
    Bug(
        "turn-never-given",
        Kind.ENDLESS,
        Edit("kernels/wkv_scan.cuh", "relay.pass_on(span);", ""),
        "wkv7-aligned",
        "wkv_forward",
        check="launch",
    ),
    Bug(
        "turns-not-cleared",
        Kind.ENDLESS,
        Edit("kernels/turns.cu", "turns[i] = 0", "{}"),
        "wkv7-aligned",
        "wkv_forward",
        check="launch",
    ),
    Bug(
        "turns-cleared-past-end",
        Kind.TAIL,
        Edit("kernels/turns.cu", "i < count", "i <= count"),
        "wkv7-aligned",
        "wkv_forward",
        check="launch",
    ),
    Bug(
        "order-forwards-both-ways",
        Kind.INDEX,
        Edit("kernels/wkv_span.cuh", "order.backward ? steps - 1 - step : step", "step"),
        "wkv7-aligned",
        "wkv_backward",
    ),
    Bug(
        "order-waits-for-later-block",
        Kind.ENDLESS,
        Edit("kernels/wkv_span.cuh", "step = place / width", "step = steps - 1 - place / width"),
        "wkv7-aligned",
        "wkv_forward",
        check="launch",
    ),
    Bug(
        "order-last-window-full",
        Kind.TAIL,
        Edit("kernels/wkv_span.cuh", "min(order.window, order.heads - first)", "order.window"),
        "wkv7-many-heads",
        "wkv_forward",
    ),
    Bug(
        "order-first-window-again",
        Kind.INDEX,
        Edit("kernels/wkv_span.cuh", "head = first + place", "head = place"),
        "wkv7-many-heads",
        "wkv_forward",
        needs_emulator=True,
    ),
]
