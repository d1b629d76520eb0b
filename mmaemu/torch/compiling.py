"""Making `torch.compile` see `emulate`.

Dynamo guards on function modes, so under a mode each set of options gets graphs of its own; graphs.py then puts our
operators in them. A mode also slows every eager operator and turns off torch's fused attention layers, so it is pushed
only when a block calls compiled code.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables.torch import get_overridable_functions
from torch._functorch._aot_autograd import autograd_cache
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from mmaemu.errors import NotReproducibleError
from mmaemu.torch import graphs, operators, rerouting
from mmaemu.torch.blocks import Entry, Run, active_run, hosted_by
from mmaemu.torch.options import inheriting

_aten = torch.ops.aten
_DYNAMO = vars(eval_frame)
_OPERATORS = {
    spelling: (ours, out_dtype_at)
    for ours, out_dtype_at, function, packet in (
        (operators.scaled_mm, 6, torch._scaled_mm, _aten._scaled_mm),
        (operators.scaled_mm_v2, 9, torch._scaled_mm_v2, _aten._scaled_mm_v2),
    )
    for spelling in (function, packet, packet.default, packet.out, ours, ours.overloadpacket)
}
_modes: Callable[[], list[TorchFunctionMode]] = torch.overrides._get_current_function_mode_stack

# Eager torch shows these two to function modes, but dynamo leaves out names that begin with an underscore.
get_overridable_functions().update((torch._scaled_mm, torch._scaled_mm_v2))
torch.compiler.allow_in_graph(torch._scaled_mm_v2)  # type: ignore[no-untyped-call]  # torch 2.11 does not know it


class Rewrite(TorchFunctionMode):
    """Puts the scaled matmuls into dynamo's own graph, where any backend sees them."""

    def __init__(self, options: str) -> None:
        super().__init__()
        self.options = options

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (torch.compiler.is_dynamo_compiling() and func in _OPERATORS):
            return func(*args, **kwargs)
        (ours, out_dtype_at), out = _OPERATORS[func], kwargs.get("out")
        named = {"self" if name == "input" else name: value for name, value in kwargs.items() if name != "out"}
        named["options"] = inheriting(named.get("options"), self.options)
        if out is None:
            return ours(*args, **named)
        if len(args) <= out_dtype_at:
            named["out_dtype"] = named.get("out_dtype") or out.dtype
        else:
            args = (*args[:out_dtype_at], args[out_dtype_at] or out.dtype, *args[out_dtype_at + 1 :])
        return operators.written_to(out, ours(*args, **named))


@cache
def _mode_for(encoded: str, ops: str) -> Rewrite:
    """Dynamo always guards on a mode's type, but on its attributes only if an operator led it to read them."""
    return type(Rewrite.__name__, (Rewrite,), {})(encoded)


def follow_blocks() -> None:
    """Called as a block opens or closes, which may happen in the eager part of a compiled function."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals is not _DYNAMO:
        frame = frame.f_back
    _set_mode(None if frame is None else active_run())


def _set_mode(run: Run | None) -> None:
    """Keep at most one of our modes, below the user's, whose exits pop the top. `torch.device` must stay lowest."""
    if run is None and not torch._C._len_torch_function_stack():
        return
    others = [other for other in _modes() if not isinstance(other, Rewrite)]
    lowest = int(bool(others) and isinstance(others[0], DeviceContext))
    ours = [] if run is None else [_mode_for(run.encoded, run.ops)]
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for each in (*others[:lowest], *ours, *others[lowest:]):
        torch._C._push_on_torch_function_stack(each)


def _watch_compiled_calls() -> None:
    """Wrap the function that dynamo calls on entering compiled code, just before it checks its guards."""
    choose_callback: Callable[[Any], Any] = eval_frame._callback_from_stance
    check_cacheable = autograd_cache.check_cacheable

    def after_setting_mode(callback: Any) -> Any:
        chosen = choose_callback(callback)
        if chosen is not None:
            if (run := active_run()) is not None:
                _require_traceable(run.ops)
                run.in_a_graph |= (run.encoded, run.ops) in graphs.TRACED
            _set_mode(run)
        return chosen

    def unless_in_a_block(graph: torch.fx.GraphModule) -> None:
        if active_run() is not None:
            raise autograd_cache.BypassAOTAutogradCache("its key, dynamo's graph, does not show mmaemu.emulate")
        check_cacheable(graph)

    eval_frame._callback_from_stance = after_setting_mode
    autograd_cache.check_cacheable = unless_in_a_block  # type: ignore[assignment]


rerouting.on_first_block.append(_watch_compiled_calls)


def _require_traceable(ops: str) -> None:
    if ops == "all":
        raise NotReproducibleError(
            "torch.compile generates kernels whose bits are not known, so it cannot run with ops='all'; "
            "call the eager model, or torch.compiler.set_stance('force_eager')"
        )


class TracedStay:
    """A block written inside a compiled function. Two calls in the graph open and close it whenever the graph runs."""

    run = None

    def __init__(self, encoded: str, ops: str) -> None:
        _require_traceable(ops)
        self.encoded, self.ops = encoded, ops

    def __enter__(self) -> None:
        _open_in_graph(self.encoded, self.ops)
        torch._C._push_on_torch_function_stack(Rewrite(self.encoded))

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_function_stack()
        _close_in_graph()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
@torch.fx.node.has_side_effect
def _open_in_graph(encoded: str, ops: str) -> None:
    rerouting.install(ops)
    if get_current_node() is None:  # otherwise dynamo is only asking what this returns
        Entry(Run(encoded, ops), _graph_frame()).__enter__()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
@torch.fx.node.has_side_effect
def _close_in_graph() -> None:
    if get_current_node() is None:
        hosted_by(_graph_frame()).__exit__()


def _graph_frame() -> Any:
    """The frame that runs the whole graph. A block tied to it ends with it, even if an error skips the closing call."""
    frame: Any = sys._getframe(2)
    if frame.f_code.co_name == "call_function":  # an interpreter, which has a frame for each node
        while frame.f_code is not torch.fx.Interpreter.run.__code__:
            frame = frame.f_back
    return frame
