"""Keeping a block's arithmetic in the graphs that `make_fx` traces, as it does to compile and to export.

Each matmul that is traced inside a block becomes an operator of ours, with aten's schema and the block's options:

- Below autograd it is `mmaemu::aten_mm` or the like, which no compiler can rewrite.
- `torch.export` traces above autocast and autograd. There it is `mmaemu::emulated_linear` or the like, which calls
  aten's operator inside a block, so that both still work.
"""

import re
from functools import partial
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor

from mmaemu.errors import NotReproducibleError
from mmaemu.ops.torch_operators import LIBRARY, define
from mmaemu.torch import operators, rerouting
from mmaemu.torch.blocks import Entry, Run, active_run
from mmaemu.torch.options import inheriting
from mmaemu.torch.products import REROUTED, overloads, uses_tf32

_BUILT_FROM_MATMULS = (
    "linear matmul linalg_matmul einsum tensordot inner bilinear chain_matmul linalg_multi_dot linalg_vecdot addr "
    "matrix_power linalg_matrix_power cov corrcoef rnn_relu_cell rnn_tanh_cell lstm_cell gru_cell"
)
TRACED: set[tuple[str, str]] = set()  # the options and ops of each block that has put an operator in a graph


def _schema(native: Any, prefix: str, added: str) -> str:
    """aten's schema under another name, with more keywords."""
    arguments, results = re.findall(r"^[^(]*\((.*)\) -> (.*)$", str(native._schema))[0]
    name = native.name().removeprefix("aten::").lstrip("_").replace(".", "_")
    return f"{prefix}_{name}({arguments}, {'' if '*,' in arguments else '*, '}{added}) -> {results}"


def _shape_only(native: Any, *args: Any, options: str, **kwargs: Any) -> Any:
    return native(*args, **kwargs)


@operators.never_compiled
def _inside_a_block(native: Any, *args: Any, options: str, tf32: bool, **kwargs: Any) -> Any:
    rerouting.install("matmul")
    run, outer = Run(options, "matmul", tf32), active_run()
    if outer is not None:
        run.calls = outer.calls
    with Entry(run):
        return native(*args, **kwargs)


def _define_transparent(native: Any) -> Any:
    name = LIBRARY.define(_schema(native, "emulated", "str options, bool tf32"))  # type: ignore[no-untyped-call]
    LIBRARY.impl(name, partial(_inside_a_block, native), "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
    return getattr(torch.ops.mmaemu, name).default


_OPAQUE = {
    native: define(_schema(native, "aten", "str options"), operator.compute, partial(_shape_only, native))
    for native, operator in REROUTED.items()
}
_TRANSPARENT = {
    native: _define_transparent(native)
    for native in (
        *(native for native, operator in REROUTED.items() if not operator.scaled),
        *(native for name in _BUILT_FROM_MATMULS.split() for native in overloads(name)),
    )
}


def _replacement(run: Run, func: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]] | None:
    if func in (operators.scaled_mm, operators.scaled_mm_v2):
        return func, {"options": inheriting(kwargs.get("options"), run.encoded)}
    if pre_dispatch and func in _TRANSPARENT and run.ops != "fp8":
        return _TRANSPARENT[func], {"options": run.encoded, "tf32": uses_tf32(run)}
    if func in REROUTED and REROUTED[func].applies(run, args):
        return _OPAQUE[func], {"options": run.encoded}
    return None


def _watch_traces() -> None:
    record = proxy_tensor.proxy_call

    def record_ours(mode: Any, func: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        if (run := active_run()) is not None:
            if run.ops == "all":
                raise NotReproducibleError(
                    "a traced graph cannot keep the arithmetic of ops='all'; run the eager model"
                )
            if replacement := _replacement(run, func, pre_dispatch, args, kwargs):
                func, kwargs, run.in_a_graph = replacement[0], kwargs | replacement[1], True
                TRACED.add((run.encoded, run.ops))
        return record(mode, func, pre_dispatch, args, kwargs)

    proxy_tensor.proxy_call = record_ours  # type: ignore[assignment]


rerouting.on_first_block.append(_watch_traces)
