"""Rerouting eager matmuls, by a kernel in front of the device's own, so that no other operator pays anything.

The kernels stay for good, since the dispatcher cannot safely drop one that another thread may be running.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmaemu.errors import NotReproducibleError
from mmaemu.torch import gradients, products
from mmaemu.torch.blocks import active_run
from mmaemu.torch.operators import never_compiled

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_LIBRARY = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
_MATMULS_IN_BACKWARD = (torch.ops.aten.addr.default, torch.ops.aten.addr_.default, torch.ops.aten._trilinear.default)
_installing = threading.Lock()
_installed: set[bool] = set()
on_first_block = [gradients.mark_functions_and_checkpoints]


class _ThreadState(threading.local):
    every_operator = False


_thread = _ThreadState()


def install(ops: str) -> None:
    with _installing:
        while on_first_block:
            on_first_block.pop()()
        for scaled in {True, ops == "fp8"} - _installed:
            _installed.add(scaled)
            _install([operator for operator in products.REROUTED.values() if operator.scaled is scaled])
            if not scaled:
                gradients.mark_operators(_LIBRARY, _MATMULS_IN_BACKWARD)


def _install(operators: list[products.Operator]) -> None:
    for operator in operators:
        _LIBRARY.impl(operator.native, partial(_reroute, operator), "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]
    gradients.mark_operators(_LIBRARY, [operator.native for operator in operators if operator.differentiable])


@contextmanager
def watching_every_operator() -> Iterator[None]:
    """Note that the mode of ops="all" is in force on this thread."""
    _thread.every_operator = True
    try:
        yield
    finally:
        _thread.every_operator = False


@never_compiled
def _reroute(operator: products.Operator, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    run = active_run()
    if run is None or not operator.applies(run, args):
        return operator.native.redispatch(keys & _BELOW, *args, **kwargs)
    if run.ops == "all" and not _thread.every_operator:
        raise NotReproducibleError(
            f"{operator.name} belongs to a block with ops='all' that is not open on this thread, so the operators "
            "around it run natively; call backward(), and resume generators, inside the block and on its thread"
        )
    return operator.compute(*args, options=None, **kwargs)
