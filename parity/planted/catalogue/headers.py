"""Bugs in the headers that many kernels share.

Those in Hopper's PTX change only which values meet: every address stays in bounds, and every
barrier gets the same arrivals and bytes.
"""

from functools import partial

from gradgate.parity.spec.bug import Bug, Kind

tile = partial(Bug.of, file="kernels/tile.cuh", case="wkv7-aligned", op="wkv_forward",
               precisions=("strict",))  # fmt: skip
warpgroup = partial(Bug.of, file="kernels/warpgroup.cuh", case="hopper-attention-grouped",
                    op="attention_forward")  # fmt: skip
hopper_ptx = partial(Bug.of, file="kernels/hopper_ptx.cuh", case="hopper-attention-grouped",
                     op="attention_forward", needs_gpu=True, architecture=90)  # fmt: skip
reduce = partial(Bug.of, file="kernels/reduce.cuh", case="loss-l2wrap", op="cross_entropy")
ptx = partial(Bug.of, file="kernels/ptx.cuh", case="attention-sharp", op="attention_forward",
              needs_gpu=True)  # fmt: skip
BUGS = [
    tile("panel-not-transposed", Kind.TRANSPOSE, "return corner[column_of(e) * stride + row_of(e)]",
         "return corner[row_of(e) * stride + column_of(e)]", case="moba-tied",
         op="attention_forward"),
    tile("tile-plain-tf32", Kind.NUMERICS, "return __float_as_uint(x - __uint_as_float(high(x)));",
         "return 0;", case="attention-sharp", op="attention_forward"),
    # Hopper transposes with stmatrix.
    tile("tile-quarters-not-exchanged", Kind.TRANSPOSE,
         "(of.quarters[2]), transpose_quarter(of.quarters[1])",
         "(of.quarters[1]), transpose_quarter(of.quarters[2])", needs_emulator=True,
         precisions=("fast",)),
    tile("tile-stored-untransposed", Kind.TRANSPOSE, "corner[column_of(e) * stride + row_of(e)] =",
         "corner[row_of(e) * stride + column_of(e)] ="),
    tile("stmatrix-quarters-exchanged", Kind.INDEX, "lane_offset(stride, !TRANSPOSE)",
         "lane_offset(stride, TRANSPOSE)", precisions=("fast",), needs_gpu=True, architecture=90),
    warpgroup("ring-opening-barrier", Kind.BARRIER, "__syncthreads();", ""),
    warpgroup("ring-release-barrier", Kind.BARRIER, "__syncwarp();", "",
              case="hopper-attention-sharp"),
    warpgroup("ring-room-unawaited", Kind.WAIT, "wait(empty[n % STAGES], n / STAGES - 1);", "",
              case="hopper-attention-sharp"),
    hopper_ptx("descriptor-next-box-too-near", Kind.INDEX, "bytes_to_next_box / 16",
               "bytes_to_next_box / 32", case="hopper-attention", needs_gpu=False, architecture=80),
    hopper_ptx("ptx-descriptor-without-stride", Kind.INDEX, "0x40000040", "0x40000000"),
    hopper_ptx("ptx-wgmma-registers-exchanged", Kind.INDEX, "{%64, %65, %66, %67}",
               "{%64, %66, %65, %67}"),
    hopper_ptx("ptx-wgmma-negated", Kind.SIGN, "adds, 1, 1, 0, %131", "adds, -1, 1, 0, %131",
               case="hopper-products", op="adapted_matmul"),
    hopper_ptx("ptx-multicast-first-rows", Kind.INDEX, '"r"(row), "r"(0)', '"r"(0), "r"(0)',
               before=', "r"(shared_address(&barrier))', case="hopper-products",
               op="adapted_matmul"),
    hopper_ptx("ptx-store-first-rows", Kind.INDEX, '"r"(row), "r"(0)', '"r"(0), "r"(0)',
               before=', "r"(shared_address(from))', case="hopper-products", op="adapted_matmul"),
    reduce("reduce-barrier-before-write", Kind.BARRIER, "__syncthreads();", "",
           after="Op>(e); });"),
    reduce("reduce-barrier-after-write", Kind.BARRIER, "__syncthreads();", "",
           before="x = per_warp[0]"),
    reduce("reduce-barrier-between-turns", Kind.BARRIER, "__syncthreads();", "",
           before="x = unpack", case="norms-extreme", op="norm_shift_forward"),
    reduce("reduce-past-shared-array", Kind.STRAY, "sums[2][WARPS]", "sums[2][1]",
           case="norms-extreme", op="norm_shift_forward", check="launch"),
    ptx("bf16-truncated", Kind.NUMERICS, "bits + 0x7fff + (bits >> 16 & 1)", "bits",
        case="rows-wide", op="swiglu_forward", needs_emulator=True, needs_gpu=False),
    ptx("ptx-pair-exchanged", Kind.INDEX, '"f"(high), "f"(low)', '"f"(low), "f"(high)',
        case="loss-l2wrap", op="cross_entropy"),
    ptx("ptx-rounds-to-zero", Kind.NUMERICS, "cvt.rn.bf16x2", "cvt.rz.bf16x2", case="rows-wide",
        op="swiglu_forward"),
    ptx("ptx-bf16-registers-exchanged", Kind.INDEX,
        '.bf16.f32 " "{%0, %1, %2, %3}, {%4, %5, %6, %7}',
        '.bf16.f32 " "{%0, %1, %2, %3}, {%4, %6, %5, %7}'),
    ptx("ptx-tf32-registers-exchanged", Kind.INDEX,
        '.tf32.f32 " "{%0, %1, %2, %3}, {%4, %5, %6, %7}',
        '.tf32.f32 " "{%0, %1, %2, %3}, {%4, %6, %5, %7}', precisions=("strict",)),
    ptx("ptx-stmatrix-not-transposed", Kind.TRANSPOSE, "stmatrix.sync.aligned.m8n8.x4.trans",
        "stmatrix.sync.aligned.m8n8.x4", case="wkv7-aligned", op="wkv_forward", architecture=90),
    ptx("ptx-ldmatrix-not-transposed", Kind.TRANSPOSE, "ldmatrix.sync.aligned.m8n8.x4.trans",
        "ldmatrix.sync.aligned.m8n8.x4"),
    ptx("ptx-half-a-copy", Kind.SHORT, "valid ? 16 : 0", "valid ? 8 : 0"),
    Bug.of("run-put-as-zeros", Kind.TERM, "(to) = run;", "(to) = {};", file="kernels/run.cuh",
           case="hopper-attention-grouped", op="attention_forward"),
    Bug.of("sigmoid-overflows", Kind.NUMERICS, "__fdividef(1, 1 + __expf(-e))",
           "__fdividef(__expf(e), 1 + __expf(e))", file="kernels/values.cuh", case="gates-extreme",
           op="gated_wkv_forward"),
]  # fmt: skip
