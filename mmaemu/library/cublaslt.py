"""Asking the installed cuBLASLt how it would run a call, posed as torch poses it. Nothing is multiplied."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

from mmaemu.cuda import CudaError
from mmaemu.cuda.driver import bindings, check
from mmaemu.library.choices import BY_SEGMENTS, FLOAT32_PARTS, MAX_PARTS, Choice, Shape, Variant

try:
    from nvmath import CudaDataType
    from nvmath.bindings import cublasLt as lt
    from nvmath.bindings.cublas import ComputeType, Operation
except ImportError as error:
    raise CudaError("recording needs NVIDIA's bindings to cuBLASLt: pip install nvmath-python") from error

DATA_TYPES = {
    "fp32": CudaDataType.CUDA_R_32F,
    "tf32": CudaDataType.CUDA_R_32F,
    "fp16": CudaDataType.CUDA_R_16F,
    "bf16": CudaDataType.CUDA_R_16BF,
    "e4m3": CudaDataType.CUDA_R_8F_E4M3,
    "e5m2": CudaDataType.CUDA_R_8F_E5M2,
    "e2m1": CudaDataType.CUDA_R_4F_E2M1,
}
_Scale = lt.MatmulMatrixScale
SCALE_MODES = {
    "none": None,
    "tensor": None,  # the default, and the only one before cuBLASLt 12.8
    "row": (_Scale.OUTER_VEC_32F, _Scale.OUTER_VEC_32F),
    "128x128,1x128": (_Scale.BLK128x128_32F, _Scale.VEC128_32F),
    "1x128,128x128": (_Scale.VEC128_32F, _Scale.BLK128x128_32F),
    "1x128,1x128": (_Scale.VEC128_32F, _Scale.VEC128_32F),
    "ue4m3/16": (_Scale.VEC16_UE4M3, _Scale.VEC16_UE4M3),
    "e8m0/32": (_Scale.VEC32_UE8M0, _Scale.VEC32_UE8M0),
}
_NVJET = 66  # the algorithm that cuts K as the recipe says
_COUNTERS_ONLY = 1024  # bytes: a smaller workspace holds no partial sums
_POINTER = 1 << 20  # the heuristic asks only whether a pointer is set and aligned


def version() -> str:
    try:
        number = lt.get_version()
    except RuntimeError as error:
        raise CudaError("cuBLASLt was not found; import the framework whose calls you want to match first") from error
    return f"cuBLASLt {number // 10000}.{number // 100 % 100}.{number % 100}"


@contextmanager
def chooser(variant: Variant, workspace: int, device: int) -> Iterator[Callable[[Shape], int]]:
    """A function from a call's sizes to the code of cuBLASLt's `Choice`, or to 0 where it refuses the call."""
    cu = bindings()
    with ExitStack() as stack:
        card = check(cu.cuDeviceGet(device))
        check(cu.cuCtxPushCurrent(check(cu.cuDevicePrimaryCtxRetain(card))))
        stack.callback(cu.cuDevicePrimaryCtxRelease, card)
        stack.callback(cu.cuCtxPopCurrent)
        try:
            yield _Query(stack, variant, workspace).choose
        except lt.cuBLASLtError as error:
            raise CudaError(f"cuBLASLt failed ({error}); this version or GPU may lack the call '{variant}'") from error


class _Query:
    """torch passes the transposed problem, so cuBLASLt's A is b, and its B is a."""

    def __init__(self, stack: ExitStack, variant: Variant, workspace: int) -> None:
        self.variant, self.addend = variant, variant.out if variant.out in ("fp32", "fp16", "bf16") else "fp16"
        self.handle = lt.create()
        stack.callback(lt.destroy, self.handle)
        compute = ComputeType.COMPUTE_32F_FAST_TF32 if variant.a == "tf32" else ComputeType.COMPUTE_32F
        self.description = lt.matmul_desc_create(compute, DATA_TYPES["fp32"])
        stack.callback(lt.matmul_desc_destroy, self.description)
        _set("matmul_desc", self.description, lt.MatmulDescAttribute, **self._attributes())
        self.preference = lt.matmul_preference_create()
        stack.callback(lt.matmul_preference_destroy, self.preference)
        b, a = variant.alignment
        limits = {"MAX_WORKSPACE_BYTES": workspace, "MIN_ALIGNMENT_A_BYTES": a, "MIN_ALIGNMENT_B_BYTES": b}
        _set("matmul_preference", self.preference, lt.MatmulPreferenceAttribute, **limits)
        self.result, self.found = lt.MatmulHeuristicResult(), np.zeros(1, np.int32)
        self.codes: dict[tuple[bytes, bool], int] = {}

    def choose(self, shape: Shape) -> int:
        (m, n, k, batch), variant = shape, self.variant
        matrices = (
            (variant.b, *((k, n) if variant.layout[1] == "t" else (n, k))),
            (variant.a, *((m, k) if variant.layout[0] == "t" else (k, m))),
            (self.addend, n, m),
            (variant.out, n, m),
        )
        layouts = [lt.matrix_layout_create(DATA_TYPES[fmt], rows, columns, rows) for fmt, rows, columns in matrices]
        try:
            for layout, (_, rows, columns) in zip(layouts, matrices, strict=True) if batch > 1 else ():
                batching = {"BATCH_COUNT": batch, "STRIDED_BATCH_OFFSET": rows * columns}
                _set("matrix_layout", layout, lt.MatrixLayoutAttribute, **batching)
            answer = self.result.ptr, self.found.ctypes.data
            lt.matmul_algo_get_heuristic(self.handle, self.description, *layouts, self.preference, 1, *answer)
        except lt.cuBLASLtError:
            return 0
        finally:
            for layout in layouts:
                lt.matrix_layout_destroy(layout)
        if not self.found[0]:
            return 0
        key = memoryview(self.result.algo).tobytes(), self.result.workspace_size > _COUNTERS_ONLY
        if key not in self.codes:
            self.codes[key] = self._code(holds_parts=key[1])
        return self.codes[key]

    def _code(self, holds_parts: bool) -> int:
        algorithm, parts = self._configured("ID"), max(self._configured("SPLITK_NUM"), -1) or 1
        reduction = self._configured("REDUCTION_SCHEME") if parts > 1 else 0
        if parts < 0:
            parts, reduction = 1, BY_SEGMENTS * holds_parts
        if parts > MAX_PARTS or algorithm > 0xFF:
            return 0
        if algorithm == _NVJET or self.variant.scaling != "none":
            return parts if reduction in (0, FLOAT32_PARTS) else 0
        tile = re.match(r"STAGES_(\d+)x", lt.MatmulStages(self._configured("STAGES_ID")).name)
        option = int(tile[1]) if tile else self._configured("CUSTOM_OPTION")
        return Choice(parts, algorithm, option, reduction).code if option <= 0xFF else 0

    def _configured(self, name: str) -> int:
        attribute = lt.MatmulAlgoConfigAttribute[name]
        value, written = np.zeros(1, lt.get_matmul_algo_config_attribute_dtype(attribute)), np.zeros(1, np.uintp)
        buffers = value.ctypes.data, value.nbytes, written.ctypes.data
        lt.matmul_algo_config_get_attribute(self.result.ptr, attribute, *buffers)  # a result begins with its algorithm
        return int(value[0])

    def _attributes(self) -> dict[str, int]:
        variant = self.variant
        b, a = (Operation.T if letter == "t" else Operation.N for letter in variant.layout)
        attributes = {"TRANSA": a, "TRANSB": b}
        if variant.scaling != "none":
            attributes |= {"A_SCALE_POINTER": _POINTER, "B_SCALE_POINTER": _POINTER, "FAST_ACCUM": variant.fast}
        if modes := SCALE_MODES[variant.scaling]:
            attributes["B_SCALE_MODE"], attributes["A_SCALE_MODE"] = modes
        if variant.bias:
            attributes |= {"BIAS_POINTER": _POINTER, "EPILOGUE": lt.Epilogue.BIAS}
        if variant.bias and variant.scaling != "none":
            attributes["BIAS_DATA_TYPE"] = DATA_TYPES[self.addend]
        return attributes


def _set(kind: str, handle: int, names: Any, **attributes: int) -> None:
    for name, number in attributes.items():
        _setter(kind, names, name)(handle, number)


@cache
def _setter(kind: str, names: Any, name: str) -> Callable[[int, int], None]:
    attribute, set_attribute = names[name], getattr(lt, f"{kind}_set_attribute")
    number_type = np.ctypeslib.as_ctypes_type(getattr(lt, f"get_{kind}_attribute_dtype")(attribute))

    def set_to(handle: int, number: int) -> None:
        value = number_type(number)
        set_attribute(handle, attribute, ctypes.addressof(value), ctypes.sizeof(value))

    return set_to
