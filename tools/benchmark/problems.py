"""What is measured, as data: a `Problem` is a call, a `Run` is that call on one kernel, and a `Row` adds targets."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mmaemu.dispatch import SHORT_NAMES

LAYERS = {"1b": (1920, 5760), "7b": (4096, 12288), "40b": (8192, 24576)}  # K x N of Evo 2's FP8 projections
CPU_KERNELS = ("cpu", "reference", "numpy", "peer:reference")
WITHOUT_WGMMA = ("ht:mma.sync", "vt:mma.sync")  # the kernels that `ht` and `vt` are on other GPUs than Hopper
BLOCK_SCALES = {"mx": ("e8m0", 32), "nvfp4": ("ue4m3", 16)}

Measure = Literal["time", "host time", "first call", "memory"]


@dataclass(frozen=True)
class Problem:
    """In attention, `batch` heads of `m` queries meet `n` keys of dim `k`, and the keys serve as values too."""

    m: int
    k: int
    n: int
    preset: str = "hopper"
    formats: tuple[str, str] = ("e4m3", "e4m3")
    acc: str = "fp32"
    data: str = "gauss40"
    batch: int = 0  # 0 for plain matrices
    row_major_b: bool = False  # otherwise b is stored [N, K], as a linear layer's weight is
    c: bool = False
    promote_every: int | None = None
    split_k: int = 1
    interface: Literal["matmul", "mm", "scaled_mm", "emulate", "jax.jit", "attention"] = "matmul"
    scales: str | None = None  # "mx" or "nvfp4" for matmul; "tensor", "row" or "block" for scaled_mm and emulate
    arrays: Literal["device", "numpy", "torch"] = "device"  # "torch" is torch on the host

    @property
    def products(self) -> int:
        return max(self.batch, 1) * self.m * self.k * self.n * (2 if self.interface == "attention" else 1)

    @property
    def shape(self) -> str:
        return "x".join(str(size) for size in (self.batch, self.m, self.k, self.n) if size)

    @property
    def variant(self) -> str:
        """How the call differs from a plain E4M3 matmul, in words."""
        words = [
            self.formats != ("e4m3", "e4m3") and " x ".join(dict.fromkeys(self.formats)),
            self.acc != "fp32" and f"{self.acc} accumulator",
            self.interface != "matmul" and self.interface,
            self.scales and f"{self.scales} scales",
            self.promote_every and f"promote every {self.promote_every}",
            self.split_k > 1 and f"split-K {self.split_k}",
            self.c and "with c",
            self.row_major_b and "row-major b",
            self.data != "gauss40" and f"{self.data} data",
            {"numpy": "NumPy", "torch": "torch on the host"}.get(self.arrays),
        ]
        return ", ".join(word for word in words if isinstance(word, str))

    def shrunk(self) -> "Problem":
        """A small call that needs the same compiled kernels."""
        return replace(self, m=min(self.m, 256), k=min(self.k, 1024), n=min(self.n, 256), batch=min(self.batch, 2))

    def without_torch(self) -> "Problem":
        """The same product, by a direct call."""
        direct = {"emulate": "scaled_mm", "jax.jit": "matmul"}.get(self.interface, self.interface)
        return replace(self, interface=direct)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Run:
    """`kernel` is a backend's name, or a rival's: "numpy" (float32), "cublas", or "peer:" and the peer's kernel."""

    problem: Problem
    kernel: str
    measure: Measure = "time"

    @property
    def is_rival(self) -> bool:
        return self.kernel in ("numpy", "cublas") or self.is_peer

    @property
    def is_peer(self) -> bool:
        return self.kernel.startswith("peer:")

    @property
    def needs_gpu(self) -> bool:
        return self.problem.arrays == "device" or self.kernel not in (*CPU_KERNELS, "auto")


class Goal(NamedTuple):
    """A least rate, or a most of anything else. With `against`, the bound is a multiple of the best of those runs."""

    quantity: Literal["rate", "seconds", "gpu_bytes", "host_bytes"]
    bound: float | None  # None to compare with `against` and demand nothing
    against: tuple[Run, ...] = ()
    name: str = ""  # what `against` is, in words


class Row(NamedTuple):
    group: str
    run: Run
    targets: tuple[Goal, ...] = ()


def run_of(problem: Problem, kernel: str, measure: Measure = "time") -> Run:
    """The run on the preset that a short name, ours or the peer's, implies."""
    name = kernel.removeprefix("peer:").removesuffix(":mma.sync").replace("v9", "v4")
    return Run(replace(problem, preset=SHORT_NAMES[name][0]) if name in SHORT_NAMES else problem, kernel, measure)


def against_numpy(problem: Problem, share: float | None) -> list[Goal]:
    float32 = Problem(problem.m, problem.k, problem.n, batch=problem.batch, arrays="numpy")
    return [Goal("rate", share, (Run(float32, "numpy"),), "NumPy")]


def against_peer(run: Run, factor: float | None) -> list[Goal]:
    """The peer's kernel of the same method, or else its best; nothing for calls that it does not take."""
    call = run.problem
    plain = Problem(call.m, call.k, call.n, call.preset, call.formats, data=call.data, arrays=call.arrays)
    letter = {"hopper": "h", "ada": "v"}.get(call.preset)
    if not letter or call not in (plain, replace(plain, promote_every=128)) or {*call.formats} - {"e4m3", "e5m2"}:
        return []
    kernel = f"{letter}{1 if run.kernel in ('plain', 'h1', 'v1') else 4}" if run.needs_gpu else "reference"
    return [Goal("rate", factor, (Run(call, f"peer:{kernel}"),), "peer")]
