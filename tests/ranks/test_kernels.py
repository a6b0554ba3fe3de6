"""The sharded step on the kernels: emulated, and on a GPU if there is one."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradgate.distributed.groups import MpiGroup
from gradgate.distributed.link_check import check_links
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.jobs import Job
from gradgate.gpu.model import neighbours
from gradgate.gpu.ops.adamw import SEGMENT, adamw_measure
from gradgate.gpu.optimizers.muon import DeviceMuon
from gradgate.gpu.runtimes.dry import no_weights
from gradgate.gpu.runtimes.schedule import in_stages
from gradgate.gpu.tensor import FLOAT32
from gradgate.gpu.weights.shards import Shards
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.group import Group
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW, Muon
from gradgate.parity.compare import bounds
from tests.gradgate_.chats import write_rows
from tests.gradgate_.models import LLAMA, QWEN2, QWEN3, RWKV7, RWKVX, random_weights
from tests.ranks.jobs import finish, start, train, training, worst_difference

pytestmark = pytest.mark.slow

MODELS = {
    "rwkvx": replace(RWKVX, chunk=4, top_k=1),
    "attention-only": replace(RWKVX, train_only="attention"),
    "state-in-segments": replace(RWKV7, train_only="state", segment=8),
    "segments": replace(RWKV7, segment=8),
    "tied": LLAMA,
    "biases": QWEN2,
    "qlora": replace(QWEN3, lora=Lora(8), quantize="nf4"),
}
# NCCL refuses two ranks on one GPU, unless each seems to have a machine of its own.
APART = """
import socket; socket.gethostname = lambda: f"machine-{RANK}"
os.environ.update(NCCL_HOSTID=socket.gethostname(), NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
"""


def copy(to, source):
    to[...] = source


ALONE = SimpleNamespace(
    rank=0,
    count=1,
    exchange=lambda value: [value],
    gather=lambda value, in_bulk: [value],
    reduce_scatter=lambda whole, part: copy(part, whole),
    all_gather=copy,
)


def group_of(rank, size, fine=False, **methods):
    """One of several ranks, to which the others send nothing. `fine` gives it many buckets."""
    group = Group()
    vars(group).update(rank=rank, size=size, communicates=True, **methods)
    group.smallest_bucket = 1 if fine else group.smallest_bucket
    return group


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(MODELS.values())),
    st.integers(1, 70),
    st.booleans(),
    st.sampled_from([AdamW, Muon]),
)
def test_the_shards_hold_every_element_once_and_equally_many(config, ranks, fine, optimizer):
    groups = (group_of(rank, ranks, fine) for rank in range(ranks))
    every = [Shards(config, neighbours(config), group, optimizer) for group in groups]
    layout = every[0].layout
    flat = np.arange(layout.segments * SEGMENT).reshape(-1, SEGMENT)
    held = [np.concatenate([flat[b.part] for b in shards.buckets]).ravel() for shards in every]
    assert {x.size for x in held} == {every[0].held_segments * SEGMENT}
    assert np.array_equal(np.sort(np.concatenate(held)), flat.ravel())
    for name, parameter in every[0].table.items():
        tensor = flat.ravel()[layout.elements_of(name)].reshape(parameter.shape)
        cuts = [own[shards.held(name)] for own, shards in zip(held, every, strict=True)]
        assert np.array_equal(every[-1].cut(name, tensor), cuts[-1])
        assert np.array_equal(every[0].joined(name, cuts), tensor)
        assert (tensor.max() < every[0].vector_segments * SEGMENT) != parameter.is_matrix
        end, has_v = every[-1].held(name).stop, name not in every[0].matrices
        assert not cuts[-1].size or (end <= every[0].adamw_segments * SEGMENT) == has_v


@pytest.mark.parametrize(
    ("others", "applied"), [((1, 1), True), ((np.nan, 1), False), ((1, np.inf), False)]
)
def test_another_ranks_sum_decides_on_this_ones_update(runtime, rng, others, applied):
    def all_gather(pairs):
        if (sums := pairs[0][0]).shape == (2, 2):
            runtime.upload(sums[0], others)

    group = group_of(1, 2, all_gather=all_gather)
    engine = KernelEngine(runtime, LLAMA, random_weights(LLAMA), "fast", group=group)
    held = engine.store.master, *engine.store.moments.values()
    before = list(map(runtime.download, held))
    batch = Batch.of(LLAMA.vocab_size, *rng.integers(LLAMA.vocab_size, size=(2, 1, 9)))
    assert engine.step([batch], AdamW(lr=0.1)).applied == applied
    changed = [(runtime.download(x) != y).any() for x, y in zip(held, before, strict=True)]
    assert changed == [applied] * 3


@pytest.mark.parametrize("config", [replace(QWEN3, layers=8), replace(RWKVX, rwkv_blocks=8)])
def test_most_buckets_are_complete_while_the_backward_pass_goes_on(emulator, config):
    engine = KernelEngine(emulator, config, no_weights(config), "fast", group=group_of(1, 4, True))
    p = engine.record(Job((1, 16), "update")).program
    stages = in_stages(p.launches, p.awaited)
    assert [launch for stage in stages for launch in stage] == p.launches
    done = np.cumsum([len(stage) for stage in stages]) / len(p.launches)
    assert (len(done), done[0] < 0.5, done[8] < 0.8) == (17, True, True)
    for number, bucket in enumerate(p.awaited):
        later = (x for stage in stages[number + 1 :] for y in stage for x in y.accesses())
        begin, end = bucket.offset, bucket.offset + bucket.nbytes
        spans = [(x.offset, x.offset + x.nbytes) for x, _ in later if x.buffer is bucket.buffer]
        assert all(stop <= begin or end <= start for start, stop in spans)


def test_the_second_stream_waits_for_the_first_and_the_first_for_it(runtime):
    """On a GPU the sums take long enough that a stream which did not wait would come too soon."""
    size = 1 << (22 if runtime.name == "cuda" else 4)
    grad, total = runtime.zeros((size, SEGMENT), FLOAT32), runtime.zeros((1,), FLOAT32)
    adamw_measure(p := Program(runtime, "strict"), grad, out=total)
    run_once(p)

    def measure(value):
        for _ in range(20):
            runtime.run(p.launches[0])
        runtime.upload(grad[-1], np.full(SEGMENT, value))
        for launch in p.launches:
            runtime.run(launch)

    measure(1)
    with runtime.side_stream():
        assert runtime.download(total)[0] == SEGMENT
        measure(2)
    runtime.join_side_stream()
    assert runtime.download(total)[0] == 4 * SEGMENT


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        ({"reduce_scatter": lambda whole, part: copy(part, whole * 1.01)}, "grad_norm"),
        ({"reduce_scatter": lambda whole, part: copy(part, -whole)}, "'s gradient"),
        ({"all_gather": lambda whole, part: copy(whole, part * 1.01)}, "the ranks' copies"),
    ],
)
def test_links_that_go_wrong_fail_the_link_check(emulator, fault, culprit):
    group = MpiGroup(SimpleNamespace(**vars(ALONE) | fault), emulator)
    with pytest.raises(GradgateError, match=f"one process in .*{culprit}"):
        check_links(ALONE, group, emulator, LLAMA, "fast")


def test_the_link_check_sees_a_wrong_exchange_of_muons_directions(emulator, monkeypatch):
    def exchanged(self, own=DeviceMuon.exchanged.fget):
        return [(whole, self._store.real[: part.shape[0]]) for whole, part in own(self)]

    check_links(ALONE, group := MpiGroup(ALONE, emulator), emulator, LLAMA, "fast", Muon)
    monkeypatch.setattr(DeviceMuon, "exchanged", property(exchanged))
    with pytest.raises(GradgateError, match=r"one process in .*_proj\.weight"):
        check_links(ALONE, group, emulator, LLAMA, "fast", Muon)


@pytest.fixture(params=["MPI", "NCCL"])
def links(request, runtime):
    """Their name, and code that leads to them."""
    if request.param == "NCCL" and runtime.name != "cuda":
        pytest.skip("needs a GPU")
    return SimpleNamespace(name=request.param, patch=APART * (request.param == "NCCL"))


def test_three_ranks_pass_the_link_check(runtime, links, tmp_path):
    code = f"""
import fcntl
from gradgate.gpu.runtimes import open_runtime
from gradgate.distributed import groups, link_check, ranks
from gradgate.parity.gate.cases.model import ModelCase
from tests.ranks.test_kernels import MODELS, Muon
runtime, three = open_runtime({runtime.name!r}), ranks.MpiRanks(3)
load = runtime.load
def load_in_turn(variants):  # so that only one rank compiles each kernel
    with open({str(tmp_path / "lock")!r}, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        load(variants)
if runtime.name != "cuda":  # there a load waits for a collective, which waits for the other ranks
    runtime.load = load_in_turn
own = groups.connect(three, runtime)
for name, config in MODELS.items():
    case = ModelCase(name, config, B=1, T=11, ignored=0.3)
    if name in ("tied", "qlora"):
        case = ModelCase(name, config, B=1, T=11, ignored=0.3, optimizer=Muon)
    for precision in ["fast", "fp8"] if name == "tied" and runtime.has_fp8 else ["fast"]:
        found = list(link_check.checks(three, own, runtime, case, precision))
        assert len(found) > 3 and all(check.passed for check in found), (name, precision, found)
own.close()
print("passed over", own)
"""
    result = finish(start(3, links.patch + code))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count(links.name) == 3


@pytest.mark.usefixtures("cli", "verse", "qwen3")
def test_two_ranks_train_like_one_process(runtime, links):
    """Five rows an epoch, so that a rank is idle in every third step."""
    rows = [{"question": f"{n}+{n}", "answer": "ab" * (1 + 7 * n)} for n in range(5)]
    write_rows(Path("chats.jsonl"), *rows)
    common = f"--backend {runtime.name} --precision strict --deterministic --steps 4 --batch-size 1"
    runs = {
        "rwkvx": f"{common} --data verse.txt --seq-len 24 --held-out-tokens 60",
        "qlora": f"{common} --model qwen3 --data chats.jsonl --no-pack --quantize nf4 --lr 1e-2",
        "muon": f"{common} --model qwen3 --data chats.jsonl --no-pack --optimizer muon --lr 1e-2",
    }
    train(1, *(f"{x} --gpus 1 --accumulation-steps 2 --out {n}-1" for n, x in runs.items()))
    result = train(2, *(f"{x} --out {n}-2" for n, x in runs.items()), patch=links.patch)
    assert f"joined by {links.name}" in result.stdout
    worst = {name: worst_difference(f"{name}-2", f"{name}-1") for name in runs}
    print(worst)
    assert all(error < bounds.GATE for error in worst.values()), worst


@pytest.mark.usefixtures("cli", "verse")
def test_a_link_that_breaks_while_every_rank_lives_ends_the_job(runtime):
    if runtime.name != "cuda":
        pytest.skip("needs a GPU")
    code = """
import time
from gradgate.distributed import worker
take, steps = worker.Worker.step, []
def step(self, *arguments):
    steps.append(1)
    if RANK == 1 and len(steps) == 3:
        self.group._nccl._comm.abort()
        self.ranks.scatter()
        time.sleep(1000)
    return take(self, *arguments)
step.__module__, step.__qualname__ = take.__module__, take.__qualname__
worker.Worker.step = step
"""
    flags = "--backend cuda --data verse.txt --seq-len 24 --batch-size 1 --log-every 1 --out run"
    job = start(2, APART + code + training(flags))
    assert any(line.startswith("step   2/") for line in job.stdout)
    result = finish(job, 30)
    assert result.returncode == 2
    assert "Error: NCCL lost its link to another GPU" in result.stderr


@pytest.mark.usefixtures("cli", "verse")
def test_each_rank_audits_its_own_part_and_no_bit_changes(runtime, links):
    flags = f"--backend {runtime.name} --preset llama-tiny --data verse.txt --seq-len 24 --steps 4"
    flags += " --deterministic --batch-size 1 --held-out-tokens 0"
    train(2, *(f"{flags} --audit-every {n} --out every-{n}" for n in (0, 1)), patch=links.patch)
    assert worst_difference("every-1", "every-0") == 0

    fault = """
from gradgate.gpu.sources import Variant
source, old = Variant.source, "return value() * up"
if RANK == 1: Variant.source = lambda v: source(v).replace(old, old + " * 1.02f")
import gradgate.parity.gate.preflight as gate; gate.gate_before_training = lambda *_, **__: None
import gradgate.distributed.link_check as links; links.check_links = lambda *_: None
"""
    result = finish(start(2, links.patch + fault + training(f"{flags} --out faulty")))
    assert "The audit of step 1 failed" in result.stderr
    assert "step 1, rank 1" in result.stderr
    assert Path("faulty/audit-000001.h5").exists()
