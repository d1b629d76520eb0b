"""`DeviceArray`: memory on a GPU with no framework, for NumPy operands, self-tests and benchmarks."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import Codes, Format
from mmaemu.arrays import kind_of, register
from mmaemu.arrays.kind import DeviceKind, Strides
from mmaemu.arrays.numpy_kind import once_each
from mmaemu.cuda import transfer
from mmaemu.cuda.driver import bindings, check, device_info, on_device
from mmaemu.cuda.views import row_major
from mmaemu.plans.matmul import Shape

_KEPT_BYTES = 256 << 20  # of freed memory, for the next call


class Place(NamedTuple):
    """A device, and the stream on which all of an array's work is ordered."""

    device: int = 0
    stream: int = 0


class _Allocation:
    address = 0

    def __init__(self, size: int, place: Place) -> None:
        self.place, self.pool, cu = place, pool_of(place.device), bindings()
        with on_device(place.device):
            if size and self.pool:
                self.address = int(check(cu.cuMemAllocFromPoolAsync(size, self.pool, place.stream)))
            elif size:
                self.address = int(check(cu.cuMemAlloc(size)))

    def free(self) -> None:
        address, self.address = self.address, 0
        if address:
            with on_device(self.place.device):
                _ = (
                    bindings().cuMemFreeAsync(address, self.place.stream)
                    if self.pool
                    else bindings().cuMemFree(address)
                )

    __del__ = free


@cache
def pool_of(index: int) -> Any:
    if not device_info(index).has_memory_pools:
        return None
    cu = bindings()
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    with on_device(index):
        pool = check(cu.cuMemPoolCreate(properties))
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    check(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_KEPT_BYTES)))
    return pool


@dataclass(frozen=True)
class DeviceArray:
    """An array that stays on the GPU between calls of `mmaemu.matmul`. Strides are in elements."""

    memory: _Allocation
    dtype: np.dtype[Any]
    shape: Shape
    strides: Strides

    @classmethod
    def empty(cls, shape: Shape, dtype: Any, place: Place) -> "DeviceArray":
        return cls(_Allocation(prod(shape) * np.dtype(dtype).itemsize, place), np.dtype(dtype), shape, row_major(shape))

    @classmethod
    def from_numpy(cls, array: NDArray[Any], device: int = 0, stream: int = 0) -> "DeviceArray":
        """Copy an array over, keeping the order of its axes in memory. Broadcast axes stay broadcast."""
        codes = once_each(kind_of(array).to_codes(array))
        outermost_first = np.argsort([-abs(stride) for stride in codes.strides], kind="stable")
        dense = np.asarray(codes.transpose(outermost_first), order="C")
        copy = cls.empty(dense.shape, array.dtype.newbyteorder("="), Place(device, stream))
        with on_device(device):
            transfer.to_device(copy.memory.address, dense.ctypes.data, dense.nbytes, stream)
        steps = [copy.strides[axis] if dense.shape[axis] > 1 else 0 for axis in np.argsort(outermost_first)]
        return replace(copy, shape=array.shape, strides=tuple(steps))

    def numpy(self) -> NDArray[Any]:
        """Wait for the array's stream, and copy the array back."""
        (device, stream), size = self.memory.place, self.dtype.itemsize
        lengths = (length if step else min(length, 1) for length, step in zip(self.shape, self.strides, strict=True))
        stored = np.empty(prod(lengths), f"u{size}")
        with on_device(device):
            transfer.to_host(stored.ctypes.data, self.memory.address, stored.nbytes, stream)
        return np.ndarray(self.shape, self.dtype, stored, strides=[step * size for step in self.strides])

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        axes = list(range(len(self.shape)))
        axes[first], axes[second] = axes[second], axes[first]
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    @property
    def T(self) -> "DeviceArray":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __getitem__(self, index: Any) -> Any:
        raise TypeError("a DeviceArray cannot be indexed, nor stand for a vector; give it two axes before copying it")


class DeviceArrayKind(DeviceKind):
    name = "DeviceArray"

    def place(self, array: DeviceArray) -> Place:
        return array.memory.place

    def cuda_index(self, place: Place) -> int:
        return place.device

    def to_codes(self, array: DeviceArray) -> Codes:
        return array.numpy().view(f"u{array.dtype.itemsize}")

    def from_codes(self, codes: Codes, fmt: Format, place: Place) -> DeviceArray:
        return DeviceArray.from_numpy(codes.view(fmt.dtype), *place)

    def stream(self, place: Place) -> int:
        return place.stream

    def pointer(self, array: DeviceArray, stream: int) -> int:
        return array.memory.address

    def strides(self, array: DeviceArray) -> Strides:
        return array.strides

    def empty(self, shape: Shape, fmt: Format, place: Place) -> DeviceArray:
        return DeviceArray.empty(shape, fmt.dtype, place)


KIND = DeviceArrayKind()
register(DeviceArray, KIND)
