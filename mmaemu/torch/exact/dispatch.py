"""The dispatch mode that sends each operator through the table."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmaemu.hardware.card_names import card_of
from mmaemu.hardware.chips import PRESETS, resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.runtime import floatmode
from mmaemu.torch.blocks import Run, active_run
from mmaemu.torch.exact import composites, conversions, experts, scalars
from mmaemu.torch.exact.refusal import Refusal
from mmaemu.torch.exact.table import AGREEING, AGREEING_ON_INTEGERS, BOOKKEEPING, EMULATED, WIDENED_BY_AUTOCAST
from mmaemu.torch.products import REROUTED

Handler = Callable[..., Any]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ORDINARY = {Tensor, torch.nn.Parameter}


def mode() -> TorchDispatchMode:
    """It holds no options: each operator asks which block it belongs to."""
    composites.install()
    return _Exact()  # type: ignore[no-untyped-call]


class _Exact(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's wrapper would import its compiler, and double the cost of each call."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not floatmode.is_default() and _governing_run():
            with floatmode.ieee_defaults():
                return self.__torch_dispatch__(func, types, args, kwargs)
        kwargs = kwargs or {}
        handler, name = _routes.get(id(func)) or _route(func)
        result = None
        if handler is not None and (run := _governing_run()):
            if types and not _ORDINARY.issuperset(types):
                return NotImplemented  # the subclass's own operators come back here
            if handler is _decomposed:
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            try:
                _require_recorded(run.options["preset"])
                result = handler(*args, **kwargs)
            except Refusal as refusal:
                raise refusal.of(func) from None
            if result is not None and name:
                run.calls[name] += 1
        if result is None:
            result = func._op(*args, **kwargs)
        if type(result) is Tensor and not result.ndim:
            scalars.note_origin(result, args)
        return result


_routes: dict[int, tuple[Handler | None, str]] = {}  # by identity, since an operator's own hash is slow
_known: list[OpOverload] = []  # keeps those identities taken


def _route(func: OpOverload) -> tuple[Handler | None, str]:
    """What to try before the device's own kernel, and the name to count it under."""
    name = func._opname if func._opname.endswith("__") else func._opname.removesuffix("_")
    _known.append(func)
    return _routes.setdefault(id(func), (_handler(func, name), "" if func in composites.WHOLE else name))


def _handler(func: OpOverload, name: str) -> Handler | None:
    if func in composites.WHOLE:
        return composites.WHOLE[func]
    if func is torch.ops.aten._grouped_mm.default:
        return experts.require_one_choice
    if func in REROUTED or func.namespace in ("mmaemu", "profiler", "prim"):
        return None
    if func.namespace == "aten" and (emulated := _emulated(func, name)):
        return partial(_unless_meta, partial(_unless_autocast, emulated) if name in WIDENED_BY_AUTOCAST else emulated)
    if func.has_kernel_for_dispatch_key(_COMPOSITE):  # these come whole under inference_mode
        return _decomposed
    if func.namespace != "aten":
        return partial(_refuse, Refusal("it is a custom operator, whose arithmetic is unknown"))
    if func.is_view or name in BOOKKEEPING or name in AGREEING:
        return None
    if name in AGREEING_ON_INTEGERS:
        return _require_integers
    if torch.Tag.nondeterministic_seeded in func.tags:
        remedy = "build the model before the block, call model.eval(), and generate with do_sample=False"
        return partial(_refuse, Refusal("it draws random numbers, which differ between devices", remedy))
    return partial(_refuse, Refusal("its bits may depend on the device, and it is not emulated"))


def _emulated(func: OpOverload, name: str) -> Handler | None:
    outs = [argument.name for argument in func._schema.arguments if argument.kwarg_only and argument.alias_info]
    in_place = name != func._opname
    if writes := EMULATED.get(f"{name}_"):
        if in_place:
            return writes
        handler: Handler | None = lambda x, *args, **kwargs: writes(x.clone(), *args, **kwargs)  # noqa: E731
    else:
        handler = EMULATED.get(f"{name}.{func._overloadname}") or EMULATED.get(name)
    if handler is None or not (in_place or outs):
        return handler
    return partial(_into, handler, outs)


def _into(handler: Handler, outs: list[str], *args: Any, **kwargs: Any) -> Any:
    """The in-place or `out=` form of an operator."""
    targets = [kwargs.pop(name) for name in outs] or [args[0]]
    if handler is EMULATED["arange"] or (handler in (EMULATED["sum"], EMULATED["mean"]) and not kwargs.get("dtype")):
        kwargs["dtype"] = targets[0].dtype
    results = handler(*args, **kwargs)
    if results is None:
        return None
    for target, result in zip(targets, results if isinstance(results, tuple) else (results,), strict=True):
        if not torch.can_cast(result.dtype, target.dtype) or (not outs and result.shape != target.shape):
            raise RuntimeError(
                f"a {result.dtype} result of shape {list(result.shape)} cannot be written to a {target.dtype} tensor "
                f"of shape {list(target.shape)}"
            )
        conversions.copy(target if result.shape == target.shape else target.resize_(result.shape), result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _unless_meta(handler: Handler, *args: Any, **kwargs: Any) -> Any:
    return None if _has_no_data(args, kwargs) else handler(*args, **kwargs)


def _unless_autocast(handler: Handler, x: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) and x.is_cpu:
        with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]  # autocast is off down here
            if torch.is_autocast_enabled("cpu"):
                raise Refusal("a card's autocast runs it in float32, and a CPU's does not", "convert the model instead")
    return handler(x, *args, **kwargs)


def _has_no_data(args: Any, kwargs: Any) -> bool:
    for x in args:
        if isinstance(x, Tensor):
            return x.is_meta
    return str(kwargs.get("device")) == "meta"


def _refuse(refusal: Refusal, *args: Any, **kwargs: Any) -> None:
    if not _has_no_data(args, kwargs):
        raise refusal.with_traceback(None)


def _require_integers(*args: Any, **kwargs: Any) -> None:
    for value in tree_leaves((args, kwargs)):
        dtype = value.dtype if isinstance(value, Tensor) else value
        if isinstance(value, float) or (
            isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
        ):
            raise Refusal("it is known only for integers")


@cache
def _require_recorded(preset: str | Preset) -> None:
    hardware = resolve_preset(preset)
    is_other_chip = hardware in PRESETS.values() and not hardware.name.startswith("hopper")
    if is_other_chip or (isinstance(preset, str) and card_of(preset) not in (None, "h100", "h200")):
        cause = f"torch's kernels are recorded on the H100 SXM and the H200, not on {getattr(preset, 'name', preset)!r}"
        raise Refusal(cause, "name one of those, or use ops='matmul'")


def _decomposed() -> None:
    """Marks an operator that torch writes in terms of others, in one way for every device."""


def _governing_run() -> Run | None:
    run = active_run()
    return run if run is not None and run.ops == "all" else None
