"""`mmaemu.emulate`: rerouting torch's scaled matmuls, in the dispatcher for eager code and in traces for compiled."""

import threading
from collections.abc import Callable, Iterator
from contextlib import _GeneratorContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from mmaemu.hardware.preset import Preset
from mmaemu.torch import operators
from mmaemu.torch.options import activated, active_options, encode_options
from mmaemu.torch.tracing import Rewrite, rewriting_compiled_code, watch_compiled_calls

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_installing = threading.Lock()


def emulate(preset: str | Preset = "hopper", **options: Any) -> "_GeneratorContextManager[None]":
    """The block of `mmaemu.emulate`."""
    return rerouted(encode_options(preset, **options))


@contextmanager
def rerouted(encoded: str) -> Iterator[None]:
    """The block of `mmaemu.emulate`, given its encoded options."""
    if torch.compiler.is_dynamo_compiling():
        with Rewrite(encoded):
            yield
        return
    with _installing:
        _install()
    with activated(encoded), rewriting_compiled_code():
        yield


@cache
def _install() -> torch.library.Library:
    """Put a kernel in front of the device's own, so that no other operator pays anything.

    It stays for good, since the dispatcher cannot safely drop a kernel that another thread may be running.
    """
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for packet, emulated in (
        (torch.ops.aten._scaled_mm, operators.run_scaled_mm),
        (torch.ops.aten._scaled_mm_v2, operators.run_scaled_mm_v2),
        (torch.ops.aten._scaled_grouped_mm, _refuse_grouped),
        (torch.ops.aten._scaled_grouped_mm_v2, _refuse_grouped),
    ):
        for native in (getattr(packet, name) for name in packet.overloads()):  # type: ignore[no-untyped-call]
            kernel = partial(_reroute, native, emulated)
            library.impl(native, kernel, "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]
    watch_compiled_calls()
    return library


def _refuse_grouped(*args: Any, options: str) -> Tensor:
    raise NotImplementedError(
        "mmaemu has no recording of torch's grouped FP8 matmul, and will not leave it native inside emulate; "
        "call torch._scaled_mm for each group"
    )


def _reroute(native: Any, emulated: Callable[..., Tensor], keys: Any, *args: Any, **kwargs: Tensor) -> Tensor:
    options = active_options()
    if options is None or args[0].is_meta:
        return native.redispatch(keys & _BELOW, *args, **kwargs)
    result = emulated(*args, options=options)
    return operators.written_to(kwargs["out"], result) if kwargs else result
