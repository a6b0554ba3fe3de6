"""Holds the kernels to the oracle, and measures their speed.

Each folder imports only those below it.

    bench/, peers/    `gradgate bench`, and the implementations that it times beside ours
    check/            `gradgate check`, for other people's kernels
    replaying.py      `gradgate parity --replay`
    audit/            checks of a real step, on a run's own weights and data
    mutants/          `gradgate parity --mutants`
    fuzz/, planted/   `gradgate fuzz`; `gradgate parity --planted`
    gate/             `gradgate parity`, its whole-model cases, and the short gate before training
    ops/              one file an op: reference, hard cases, fuzzing strategy and bugs; start here
    spec/             the types with which those files declare all that
    report/           a case's results and its culprit, on a terminal and as HTML
    compare/          every bound, a tensor's error, and the sampling of large tensors
    samples.py        random weights and batches
"""
