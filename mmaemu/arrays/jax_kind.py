"""JAX arrays. Imported only once a caller has passed one."""

import threading
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from mmaemu.arithmetic.formats import Codes, Format
from mmaemu.arrays.kind import DeviceKind, Strides


class _BeingWritten(NamedTuple):
    """An array for JAX to import. It counts as ready once the stream that JAX names has got past our kernels."""

    array: Any
    make_wait: Callable[[int], None]

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int, **options: Any) -> Any:
        self.make_wait(stream)
        return self.array.__dlpack__(stream=stream, **options)


class JaxKind(DeviceKind):
    """JAX has no current stream. DLPack orders our work after its inputs, and JAX's next work after our result."""

    name = "JAX"

    def place(self, array: Any) -> Any:
        if isinstance(array, jax.core.Tracer):
            raise TypeError("this function needs concrete arrays; inside jax.jit, call it through jax.pure_callback")
        if len(array.devices()) > 1:
            raise ValueError("this array is sharded over several devices; gather it with jax.device_put first")
        return array.device

    def cuda_index(self, place: Any) -> int | None:
        return place.local_hardware_id if "cuda" in place.client.platform_version.lower() else None

    def to_codes(self, array: Any) -> Codes:
        return np.asarray(array).view(f"u{array.dtype.itemsize}")

    def from_codes(self, codes: Codes, fmt: Format, place: Any) -> Any:
        with jax.ensure_compile_time_eval():  # inside jit, a call on constants gives a constant
            return jax.device_put(codes.view(self._held_as(fmt, place)), place)

    def stream(self, place: Any) -> int:
        return place.get_stream_for_external_ready_events()

    def pointer(self, array: Any, stream: int) -> int:
        if jax.dtypes.itemsize_bits(array.dtype) < 8:
            raise TypeError("JAX packs FP4 and FP6 on a GPU; pass uint8 codes, one a byte, and name them by in_format")
        array.__dlpack__(stream=stream)
        return array.unsafe_buffer_pointer()

    def strides(self, array: Any) -> Strides:
        order = list(array.format.layout.major_to_minor)
        return tuple(prod(array.shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(array.ndim))

    def empty(self, shape: tuple[int, ...], fmt: Format, place: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.numpy.empty(shape, self._held_as(fmt, place), device=place)

    def hand_over(self, result: Any, in_use: Sequence[Any], make_wait: Callable[[int], None]) -> Any:
        # JAX reuses a dropped array's memory at once, so a thread holds on to ours until the kernels have finished.
        ready = jax.dlpack.from_dlpack(_BeingWritten(result, make_wait))
        threading.Thread(target=jax.block_until_ready, args=([ready, result, *in_use],)).start()
        return ready

    def _held_as(self, fmt: Format, place: Any) -> np.dtype[Any]:
        """JAX has no FP6, and packs FP4 on a GPU; those stay as raw codes."""
        return fmt.code_dtype if fmt.bits == 6 or (fmt.bits == 4 and place.platform != "cpu") else fmt.dtype


KIND = JaxKind()
