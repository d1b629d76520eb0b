"""The settings of torch, and the environment variables, that change what a matmul returns on CUDA."""

import os
import re
from functools import cache
from typing import NamedTuple

import torch

from mmaemu.errors import NotReproducibleError
from mmaemu.library.splits import UnsureWorkspace

_MIB = 1 << 20
_USUAL_LT = _MIB
_USUAL_CUBLAS = (32 * _MIB, 8 * _MIB + (128 << 10))  # from Hopper on, and before it
_HAS_SIZE_SETTERS = hasattr(torch._C, "_cuda_getCublasLtWorkspaceSize")
_REDUCTIONS = {
    torch.float16: torch._C._get_cublas_allow_fp16_reduced_precision_reduction,
    torch.bfloat16: torch._C._get_cublas_allow_bf16_reduced_precision_reduction,
}


class Environment(NamedTuple):
    CUBLASLT_WORKSPACE_SIZE: str | None
    CUBLAS_WORKSPACE_CONFIG: str | None
    TORCH_CUBLASLT_UNIFIED_WORKSPACE: str | None
    DISABLE_ADDMM_CUDA_LT: str | None
    NVIDIA_TF32_OVERRIDE: str | None
    torch_version: str


def read_environment() -> Environment:
    return Environment._make([*map(os.environ.get, Environment._fields[:-1]), str(torch.__version__)])


def allows_tf32(environment: Environment) -> bool:
    if environment.NVIDIA_TF32_OVERRIDE in ("0", "1"):
        return environment.NVIDIA_TF32_OVERRIDE == "1"
    return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")


def prefers_lt() -> bool:
    return torch._C._get_blas_preferred_backend() == torch._C._BlasBackend.Cublaslt


def always_through_lt(workspace: int | UnsureWorkspace | None) -> dict[str, int | UnsureWorkspace]:
    """The option that gives cuBLASLt's workspace to a call that would usually go to plain cuBLAS."""
    if isinstance(workspace, int):
        return {"plain_workspace": workspace}
    return {"workspace": workspace or _unsure(_USUAL_LT, "torch.backends.cuda.preferred_blas_library")}


def rounds_parts(dtype: torch.dtype) -> bool:
    """Whether cuBLAS may round the parts of a split to the result's dtype."""
    return dtype not in _REDUCTIONS or bool(_REDUCTIONS[dtype]()[0])


def require_usual_sums(dtype: torch.dtype, split_is_given: bool) -> None:
    """Refuse the settings under which cuBLAS picks kernels that have not been recorded."""
    if dtype is torch.float16 and torch._C._get_cublas_allow_fp16_accumulation():
        raise NotReproducibleError(
            "torch.backends.cuda.matmul.allow_fp16_accumulation is on, and cuBLAS's order of sums is then not known; "
            "turn it off, or call mmaemu.matmul with acc_dtype=float16"
        )
    if split_is_given:
        return
    if dtype in _REDUCTIONS and not _REDUCTIONS[dtype]()[1]:
        cause = "torch.backends.cuda.matmul forbids splitting K"
    elif torch._C._get_sm_carveout_experimental():
        cause = "torch is set to keep some multiprocessors from cuBLAS"
    else:
        return
    raise NotReproducibleError(
        f"{cause}, and the recorded splits are for its usual settings; pass split_k=1 for one chain, or the count"
    )


def changed_workspace(environment: Environment, through_lt: bool) -> UnsureWorkspace | None:
    """The workspace that this torch would give cuBLASLt, or plain cuBLAS, if it may not be the usual one."""
    if _HAS_SIZE_SETTERS and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        sizes = torch.backends.cuda.cublas_workspace_size(), torch.backends.cuda.cublaslt_workspace_size()
        return _workspaces(environment, *sizes)[through_lt]
    return _workspaces(environment)[through_lt]


@cache
def _workspaces(
    environment: Environment, cublas_size: int = _USUAL_CUBLAS[0], lt_size: int = _USUAL_LT
) -> tuple[UnsureWorkspace | None, UnsureWorkspace | None]:
    """cuBLAS's and cuBLASLt's. The sizes are those that torch's own functions report, where it has them."""
    cublas = lt = None
    if pools := re.findall(r":(\d+):(\d+)", environment.CUBLAS_WORKSPACE_CONFIG or ""):
        cublas = _unsure(sum(1024 * int(kib) * int(count) for kib, count in pools), "CUBLAS_WORKSPACE_CONFIG")
    if cublas_size not in (*_USUAL_CUBLAS, cublas and cublas.size):
        cublas = _unsure(cublas_size, "torch.backends.cuda.cublas_workspace_size")
    shared = environment.TORCH_CUBLASLT_UNIFIED_WORKSPACE != "0"
    if kib := re.match(r"\s*\+?(\d+)", environment.CUBLASLT_WORKSPACE_SIZE or ""):
        lt = _unsure(1024 * int(kib[1]), "CUBLASLT_WORKSPACE_SIZE")
    elif shared and environment.torch_version.startswith("2.12."):
        lt = cublas or _unsure(_USUAL_CUBLAS[0], "torch 2.12")
    if lt_size not in (_USUAL_LT, lt and lt.size):
        lt = _unsure(lt_size, "torch.backends.cuda.cublaslt_workspace_size")
    if shared and cublas and cublas.size < (lt.size if lt else _USUAL_LT):  # one allocation serves both
        lt = cublas
    return cublas, lt


def _unsure(size: int, setting: str) -> UnsureWorkspace:
    return UnsureWorkspace(size, f"{setting} gives cuBLAS a workspace of {size / _MIB:g} MiB")
