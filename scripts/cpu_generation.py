"""Compare RWKV-7's generation on the `cpu` back end with the `rwkv` package's. Needs PyTorch.

    python -m scripts.cpu_generation --size 0.1B --threads 8

Both sides get the same random weights and threads, and draw one row at the same temperature and
top-p. They take turns, so that other load on the machine slows both alike.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.oracle.spec.sampling import Sampling

PUBLISHED_RANKS = LowRank(w=64, a=64, v=32, g=128)
SIZES = {
    "0.1B": replace(RwkvConfig.rwkv7(12, 768), low_rank=PUBLISHED_RANKS, frozen=True),
    "0.4B": replace(RwkvConfig.rwkv7(24, 1024), low_rank=PUBLISHED_RANKS, frozen=True),
}
TEMPERATURE, TOP_P = 0.8, 0.95
PAUSE = 0.3  # seconds, in which the other side's threads stop spinning

Step = Callable[[], None]  # draws one token


def random_weights(config: ModelConfig) -> dict[str, Array]:
    """Activations stay near 1. Logits spread by about 4, so that top-p keeps few, as if trained."""
    rng, weights = np.random.default_rng(0), {}
    for name, parameter in parameter_table(config).items():
        noise = rng.standard_normal(parameter.shape, np.float32)
        weights[name] = noise / config.width**0.5 if parameter.is_matrix else 0.5 + 0.3 * noise
    weights[config.head] *= 7
    return weights


def gradgate_step(config: ModelConfig, weights: Weights) -> Step:
    decoder = OracleEngine(config, weights, "fast").decoder(1)
    decoder.use(Sampling(TEMPERATURE, top_p=TOP_P))
    decoder.feed({0: [1]})
    decoder.begin(0, key=0, prompt=[1])

    def step() -> None:
        decoder.sample({0: 1})

    return step


def rwkv_step(path: Path, dtype: str) -> Step:
    os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="1", RWKV_CUDA_ON="0")
    with redirect_stdout(None):
        from rwkv.model import RWKV
        from rwkv.utils import PIPELINE

        model = RWKV(str(path.with_suffix("")), f"cpu {dtype}")
    pipeline, token, state = PIPELINE(model, "rwkv_vocab_v20230424"), 1, model.generate_zero_state()

    def step() -> None:
        nonlocal token, state
        logits, state = model.forward([token], state)
        token = pipeline.sample_logits(logits, TEMPERATURE, TOP_P)

    return step


def tokens_per_second(step: Step, tokens: int) -> float:
    time.sleep(PAUSE)
    step()
    start = time.perf_counter()
    for _ in range(tokens):
        step()
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, default="0.1B")
    parser.add_argument("--threads", type=int, nargs="+", default=[len(os.sched_getaffinity(0))])
    parser.add_argument("--tokens", type=int, default=16, help="in each turn")
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()

    config = SIZES[args.size]
    weights = random_weights(config)
    sides = {"gradgate float32": gradgate_step(config, weights)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pth")
        torch.save({name: torch.from_numpy(w) for name, w in weights.items()}, path)
        sides |= {f"rwkv {dtype}": rwkv_step(path, dtype) for dtype in ("fp32", "bf16")}

    for threads in args.threads:
        torch.set_num_threads(threads)
        with threadpool_limits(threads):
            turns = [
                [tokens_per_second(step, args.tokens) for step in sides.values()]
                for _ in range(1 + args.turns)
            ][1:]  # TorchScript compiles in the first
        ours, *theirs = speeds = [median(own) for own in zip(*turns, strict=True)]
        print(f"RWKV-7 {args.size}, threads: {threads}")
        for name, speed in zip(sides, speeds, strict=True):
            print(f"  {name:18}{speed:7.1f} tokens/s")
        print(f"  {'ratio to its best':18}{ours / max(theirs):7.2f}", flush=True)


if __name__ == "__main__":
    main()
