"""`mmaemu matmul`, `identify` and `trace`."""

import hashlib
from argparse import Namespace
from typing import Any

import numpy as np

from mmaemu import analysis
from mmaemu.cli import containers, library_calls
from mmaemu.cli.operands import Inputs, input_specs
from mmaemu.cli.output import print_json
from mmaemu.ops.product import Product


def matmul(options: Namespace) -> int:
    containers.require_output(options.output, [*input_specs(options).values(), *filter(None, [options.split_table])])
    if library_calls.is_library_call(options):
        result = np.asarray(library_calls.multiply(Inputs(options)))
    else:
        chosen = _order(options) | {"sparse": bool(options.sparse), "backend": options.backend}
        result = np.asarray(_product(options).compute(**chosen))
    containers.write(options.output, result)
    digest = hashlib.sha256(result.tobytes()).hexdigest()
    if options.json:
        print_json({"output": options.output, "dtype": result.dtype.name, "shape": result.shape, "sha256": digest})
    else:
        print(f"wrote {options.output}: {result.dtype.name} {list(result.shape)}, sha256 {digest}")
    return 0


def identify(options: Namespace) -> int:
    inputs = Inputs(options)
    product = inputs.product(acc=None)
    observed = inputs.load("observed", options.out_format, "--out-format")
    if observed.dtype == np.float64:
        raise ValueError(f"{options.observed} holds float64; name the format that the GPU gave with --out-format")
    chosen = {"presets": options.preset, "scale": options.scale, "backend": options.backend}
    chosen |= {"budget": None} if options.no_budget else {}
    chosen |= _extras(product)
    if library_calls.wants_library(options):
        # mm has one recipe, which identify tries unasked.
        recipes = None if options.recipe == ["cublas"] and product.in_format[0].size > 1 else options.recipe
        chosen |= {"block_scales": None, "recipes": recipes, **library_calls.arguments(inputs, product)}
    matches = analysis.identify(product.a, product.b, observed, **chosen)
    if matches.advice and observed.dtype == np.float32:
        matches.advice += (
            "\nIf the output was widened to float32 before it was saved, name its format with --out-format."
        )
    if matches.advice and product.b.ndim > 1 and product.b.shape[-1] == product.b.shape[-2] and not options.transpose_b:
        matches.advice += "\nb is square: if it is a weight stored as [N, K], add --transpose-b."
    if options.json:
        print_json(matches.to_dict())
    else:
        print(f"{matches}\nThe first is {matches[0].call}" if matches else matches)
    return int(not matches)


def trace(options: Namespace) -> int:
    product = _product(options)
    chosen = {"batch": options.batch, **_extras(product), **_order(options)}
    traced = analysis.trace(product.a, product.b, options.i, options.j, **chosen)
    window = traced.window(options.stage)
    if options.json:
        print_json(traced.to_dict() | {"window": window})
    else:
        print(f"{traced}\n\n{window}")
    return 0


def _product(options: Namespace) -> Product:
    return Inputs(options).product(options.acc or "fp32")


def _order(options: Namespace) -> dict[str, Any]:
    named = {"preset": options.preset, "promote_every": options.promote_every, "acc_dtype": options.acc or "fp32"}
    return {**named, "split_k": 1 if options.split_k is None else options.split_k}


def _extras(product: Product) -> dict[str, Any]:
    return {"c": product.c, "block_scales": product.block_scales, "in_format": product.in_format}
