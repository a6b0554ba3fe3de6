"""Bugs in the graph and the runtimes: placement, scheduling, capture and cuBLASLt's calls."""

from gradgate.parity.spec.bug import Bug, Kind

BUGS = [
    Bug.of("tokens-frozen-in-graph", Kind.FROZEN, "self._runtime.upload(recorded.integers,",
           "recorded.replays or self._runtime.upload(recorded.integers,", file="graph/programs.py",
           case="qwen2-small", check="graph loss"),
    Bug.of("memory-reused-too-soon", Kind.ALIAS, "+ rest < life.first",
           "<= life.first and ending[0] in offsets", file="graph/placement.py", case="qwen2-small",
           check="graph grad_norm"),
    Bug.of("large-temporaries-overlap", Kind.ALIAS, "tops[:-1] >= size", "tops[:-1] >= size // 2",
           file="graph/placement.py", case="qwen3-qlora", check="graph grad_norm"),
    Bug.of("waits-for-latest-only", Kind.WAIT, "result.append(needs - {index})",
           "result.append(set(sorted(needs - {index})[-1:]))", file="runtimes/schedule.py",
           case="rwkvx-dense", check="graph loss"),
    Bug.of("writer-overtakes-reader", Kind.WAIT, "writer + readers if written else writer",
           "writer", file="runtimes/schedule.py", case="qwen3-qlora", check="graph grad_norm"),
    Bug.of("cublas-adds-nothing", Kind.TERM, "(_ONE, launch.add)", "(_ZERO, launch.add)",
           file="runtimes/cublas.py", case="rwkvx-small", op="matmul", needs_gpu=True),
    Bug.of("cublas-first-of-a-pair", Kind.SHORT, "if batch > 1:", "if batch > 2:",
           file="runtimes/cublas.py", case="rwkvx-small", op="matmul", needs_gpu=True),
    Bug.of("capture-misses-last-launch", Kind.SHORT, "self._launch(launch, stream)",
           "launch is launches[-1] or self._launch(launch, stream)", file="runtimes/cuda.py",
           case="rwkvx-small", check="adamw rwkv.emb.weight", only="adamw ", needs_gpu=True),
    Bug.of("box-map-not-swizzled", Kind.INDEX,
           "driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B",
           "driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE", file="runtimes/tensor_map.py",
           case="hopper-attention-grouped", op="attention_forward", needs_gpu=True,
           architecture=90),
]  # fmt: skip
