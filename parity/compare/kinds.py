"""The kinds of check, by which a case's result groups them."""

MODEL, COSINE, OPS, GRAPH, ADAMW, L2WRAP = "model", "cosine", "op", "graph", "adamw", "l2wrap"
MUON, OFFSETS = "muon", "offsets"
DIFFERENCES, PROPERTY, EXCUSED = "differences", "property", "excused"  # the fuzzer's own

LAUNCH = "launch"  # in place of a result's name, where the runtime raised a fault

TITLES = {
    MODEL: "whole model",
    COSINE: "1 - cosine",
    OPS: "ops replayed",
    GRAPH: "graph",
    ADAMW: "AdamW",
    MUON: "Muon",
    L2WRAP: "L2Wrap alone",
    OFFSETS: "far offsets",
    DIFFERENCES: "differences",
    PROPERTY: "property",
    EXCUSED: "excused",
}
