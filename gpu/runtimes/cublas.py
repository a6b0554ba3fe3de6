"""Plain matmuls through cuBLASLt, whose calls a graph can capture (CuPy's cannot be)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas, cublasLt

from gradgate.gpu.launches import MatmulLaunch, MatmulProblem
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, DType

MAX_WORKSPACE_BYTES = 32 << 20
CANDIDATES = 8

_TYPES = {FLOAT32: CudaDataType.CUDA_R_32F, BFLOAT16: CudaDataType.CUDA_R_16BF}
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


class Plan(NamedTuple):
    """A matmul's descriptors. cuBLAS is column-major, so it computes bᵀ aᵀ, and `first` is b."""

    description: int
    first: int
    second: int
    out: int
    algorithm: Any  # the heuristic's result, which begins with the algorithm

    @property
    def workspace_bytes(self) -> int:
        return int(self.algorithm.workspace_size)


class Cublas:
    def __init__(self) -> None:
        self._handle = cublasLt.create()
        self.version = cublasLt.get_version()

    def multiply(self, plan: Plan, launch: MatmulLaunch, stream: int) -> None:
        workspace = launch.workspace
        beta, add = (_ZERO, launch.out) if launch.add is None else (_ONE, launch.add)
        cublasLt.matmul(
            self._handle,
            plan.description,
            _ONE.ctypes.data,
            *(launch.b.address, plan.first),
            *(launch.a.address, plan.second),
            beta.ctypes.data,
            *(add.address, plan.out),
            *(launch.out.address, plan.out),
            plan.algorithm.ptr,
            *((0, 0) if workspace is None else (workspace.address, workspace.nbytes)),
            stream,
        )

    def candidates(self, p: MatmulProblem) -> list[Plan]:
        """Return the algorithms that cuBLASLt's heuristic suggests, the best first."""
        compute = cublas.ComputeType["COMPUTE_32F_FAST_TF32" if p.split else "COMPUTE_32F"]
        description = cublasLt.matmul_desc_create(compute, _TYPES[FLOAT32])
        _set_description(description, TRANSA=p.transpose_b, TRANSB=p.transpose_a)
        first = _layout(p.batch, *((p.n, p.k) if p.transpose_b else (p.k, p.n)), p.dtype)
        second = _layout(p.batch, *((p.k, p.m) if p.transpose_a else (p.m, p.k)), p.dtype)
        out = _layout(p.batch, p.m, p.n, p.out_dtype)

        preference = cublasLt.matmul_preference_create()
        _set_preference(
            preference,
            MAX_WORKSPACE_BYTES=MAX_WORKSPACE_BYTES,
            # The other schemes round split-K's partial sums to the output's type.
            REDUCTION_SCHEME_MASK=cublasLt.ReductionScheme.COMPUTE_TYPE,
            **{f"MIN_ALIGNMENT_{matrix}_BYTES": p.alignment for matrix in "ABCD"},
        )
        results, found = cublasLt.MatmulHeuristicResult(CANDIDATES), np.zeros(1, np.int32)
        cublasLt.matmul_algo_get_heuristic(
            *(self._handle, description, first, second, out, out, preference),
            *(CANDIDATES, results.ptr, found.ctypes.data),
        )
        cublasLt.matmul_preference_destroy(preference)
        algorithms = [results[index] for index in range(int(found[0]))]
        usable = [x for x in algorithms if not p.adds or p.in_place or _works_out_of_place(x)]
        if not usable:
            raise RuntimeError(f"cuBLASLt has no algorithm for {p}.")
        return [Plan(description, first, second, out, algorithm) for algorithm in usable]


def _layout(batch: int, rows: int, columns: int, dtype: DType) -> int:
    layout: int = cublasLt.matrix_layout_create(_TYPES[dtype], columns, rows, columns)
    if batch > 1:
        _set_layout(layout, BATCH_COUNT=batch, STRIDED_BATCH_OFFSET=rows * columns)
    return layout


def _works_out_of_place(algorithm: Any) -> bool:
    attribute = cublasLt.MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT
    answer = np.zeros(1, cublasLt.get_matmul_algo_cap_attribute_dtype(attribute))
    written = np.zeros(1, np.uint64)
    cublasLt.matmul_algo_cap_get_attribute(
        algorithm.ptr, attribute, answer.ctypes.data, answer.nbytes, written.ctypes.data
    )
    return bool(answer[0])


def _setter(attributes: Any, dtype_of: Any, set_attribute: Any) -> Callable[..., None]:
    def set_all(target: int, **values: int) -> None:
        for name, value in values.items():
            array = np.array([value], dtype_of(attributes[name]))
            set_attribute(target, attributes[name], array.ctypes.data, array.nbytes)

    return set_all


_set_description = _setter(
    cublasLt.MatmulDescAttribute,
    cublasLt.get_matmul_desc_attribute_dtype,
    cublasLt.matmul_desc_set_attribute,
)
_set_layout = _setter(
    cublasLt.MatrixLayoutAttribute,
    cublasLt.get_matrix_layout_attribute_dtype,
    cublasLt.matrix_layout_set_attribute,
)
_set_preference = _setter(
    cublasLt.MatmulPreferenceAttribute,
    cublasLt.get_matmul_preference_attribute_dtype,
    cublasLt.matmul_preference_set_attribute,
)
