"""Products and `quantize` under JAX's transformations. Imported only once a caller has passed a tracer.

Each member of a `vmap` has the plan of the call as it is written. Gradients are those of the exact product, as if no
rounding had happened.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mmaemu.arithmetic.epilogue import reads_scales
from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.arithmetic.order import Order
from mmaemu.dispatch import execute, long_name
from mmaemu.ops.jax_callbacks import staged
from mmaemu.plans.matmul import Operands, Plan, Shape


def multiply_traced(plan: Plan, operands: Operands[Any], backend: str) -> Any:
    long_name(backend, plan.preset)
    return _product(plan, backend, operands)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(plan: Plan, backend: str, operands: Operands[Any]) -> Any:
    plans = {plan.shape: plan}  # backends remember their work by plan

    def compute(shape: Shape, *codes: Any) -> Any:
        if shape not in plans:
            plans[shape] = replace(plan, batch=shape[:-2])
        return execute(plans[shape], Operands._make(codes), backend)

    return staged(compute, operands, plan.shape, plan.out, vmap_method="expand_dims")


def _backward(plan: Plan, backend: str, operands: Operands[Any], gradient: Any) -> tuple[Operands[Any]]:
    if plan.is_float64:
        exact = jax.vjp(lambda x: jnp.matmul(x.a, x.b, precision="highest") + (0 if x.c is None else x.c), operands)
        return exact[1](gradient)
    (a, b, addend, factor), pull_back = jax.vjp(partial(_exact_terms, plan), operands)
    scaled = gradient.astype(jnp.float32) * factor
    to_a, to_b = (_gradient_product(plan, backend, *pair) for pair in ((scaled, b.mT), (a.mT, scaled)))
    to_factor = jnp.zeros(())
    if operands.scale_result is not None:
        to_factor = gradient.astype(jnp.float32) * (jnp.matmul(a, b, precision="highest") + addend)
    gradients = zip((to_a, to_b, scaled, to_factor), (a, b, addend, factor), strict=True)
    return pull_back(tuple(_summed_to(each, term.shape) for each, term in gradients))


_product.defvjp(lambda plan, backend, operands: (_product(plan, backend, operands), operands), _backward)


def _gradient_product(plan: Plan, backend: str, x: Any, y: Any) -> Any:
    """One chain of the same instruction where the gradient has its operands' format, and float32 otherwise."""
    fmt = plan.arithmetic.a
    if not (fmt.size == 2 and plan.out == fmt == plan.arithmetic.b):
        return jnp.matmul(x, y, precision="highest")
    batch, (m, k), n = np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2:], y.shape[-1]
    chain = Plan(plan.arithmetic, batch, m, n, Order(k, max(k, 1)), FP32, preset=plan.preset)
    return _product(chain, backend, Operands(x.astype(fmt.dtype), y.astype(fmt.dtype)))


def _exact_terms(plan: Plan, operands: Operands[Any]) -> tuple[Any, Any, Any, Any]:
    """Float32 arrays for which the result, but for its roundings, is (a @ b + addend) * factor."""
    arithmetic, epilogue = plan.arithmetic, plan.epilogue
    a, b = _values(operands.a, arithmetic.a), _values(operands.b, arithmetic.b)
    if arithmetic.scale:
        a *= _spread(_values(operands.block_a, arithmetic.scale), (1, arithmetic.scale_block), a.shape)
        b *= _spread(_values(operands.block_b, arithmetic.scale), (arithmetic.scale_block, 1), b.shape)
    if operands.scale_a is not None and operands.scale_b is not None:
        run = plan.order.run if plan.order.run and reads_scales(epilogue.promotion) else 1
        a *= _spread(operands.scale_a, (epilogue.rows, run), a.shape)
        b *= _spread(operands.scale_b, (run, epilogue.columns), b.shape)
    addends = (each.astype(jnp.float32) for each in (operands.c, operands.bias) if each is not None)
    factor = jnp.ones(()) if operands.scale_result is None else operands.scale_result
    return a, b, sum(addends, jnp.zeros(())), factor


def _values(array: Any, fmt: Format) -> Any:
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(jnp.float32)
    if fmt.size == 1:
        return jnp.asarray(fmt.decode(np.arange(256, dtype=np.uint8)), jnp.float32)[array]
    return jax.lax.bitcast_convert_type(array, fmt.dtype).astype(jnp.float32)


def _spread(scales: Any, shared_by: tuple[int, int], shape: Shape) -> Any:
    scales = jnp.atleast_2d(scales)
    for axis, count in zip((-2, -1), shared_by, strict=True):
        if scales.shape[axis] > 1 and count > 1:
            scales = jnp.take(scales, np.arange(shape[axis]) // count, axis)
    return scales


def _summed_to(gradient: Any, shape: Shape) -> Any:
    """Undo a broadcast."""
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def quantize_traced(x: Any, scale: Any, out: Format, quantize: Callable[[Any, Any], Any]) -> Any:
    """`quantize(x, scale)` does the work. As with JAX's own casts, the gradient passes through the rounding."""
    number = not hasattr(scale, "shape") or isinstance(scale, np.generic)
    dtypes = x.dtype, None if number else scale.dtype

    def compute(shape: Shape, *codes: Any) -> Any:
        x, factors = (each if each is None else _viewed(each, dtype) for each, dtype in zip(codes, dtypes, strict=True))
        return quantize(x, scale if number else factors)

    @jax.custom_jvp
    def rounded(x: Any, factors: Any) -> Any:
        return staged(compute, (x, factors), x.shape, out, vmap_method="broadcast_all")

    def exact(x: Any, factors: Any) -> Any:
        return (x.astype(jnp.float32) * (scale if number else factors.astype(jnp.float32))).astype(out.dtype)

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), jax.jvp(exact, primals, tangents)[1]))
    return rounded(x, None if number else scale)


def _viewed(codes: Any, dtype: Any) -> Any:
    return codes.view(dtype) if isinstance(codes, np.ndarray) else replace(codes, dtype=np.dtype(dtype))
