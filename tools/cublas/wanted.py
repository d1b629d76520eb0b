"""Which lines the shipped tables should hold, the most useful first."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import chain, product
from math import sqrt
from pathlib import Path
from typing import NamedTuple

from mmaemu.arithmetic.order import ceil_div
from mmaemu.library.choices import Shape, Variant
from mmaemu.library.model_layers import Layer, layers_of
from mmaemu.library.recording import USUAL_VARIANTS
from mmaemu.library.rules import MIB, unsplit_from_outputs

MAX_TOKENS = 32768
SMALL = 32
HALVES = ("bf16", "fp16")


class Line(NamedTuple):
    workspace: int
    variant: Variant
    shape: Shape
    length: int
    step: int = 1  # only multiples of this are asked about


def models() -> list[dict[str, int]]:
    with Path(__file__).with_name("models.csv").open() as file:
        return [{key: int(size) for key, size in row.items() if size and key != "name"} for row in csv.DictReader(file)]


def is_aligned(layer: Layer) -> bool:
    return layer[0] % 8 == layer[1] % 8 == 0


def _heads(model: dict[str, int]) -> tuple[int, int]:
    return model["num_attention_heads"], model.get("head_dim", model["hidden_size"] // model["num_attention_heads"])


def _expert_layers(model: dict[str, int]) -> list[Layer]:
    hidden, inner = model["hidden_size"], model.get("moe_intermediate_size", model["intermediate_size"])
    return [(2 * inner, hidden), (hidden, inner)]


WHOLE = sorted({layer for model in models() for layer in layers_of(model)})
SHARDS = {layer for model, shards in product(models(), (2, 4, 8)) for layer in layers_of(model, shards)}
ALIGNED = sorted(filter(is_aligned, {*WHOLE, *SHARDS}))
ODD = [layer for layer in WHOLE if not is_aligned(layer)]
GPT2 = [(hidden, 4 * hidden) for hidden in (768, 1024, 1280, 1600)]  # the layers that can split; their layout is "nn"
HIDDEN = sorted({model["hidden_size"] for model in models()})
# With those of tokenizers to which a few tokens are often added.
VOCABULARIES = sorted({n for n, _ in ODD if n > 1000} | {32003, 32100, 50258, 50277, 119547, 128258, 151646, 151665})
HEADS = sorted({_heads(model) for model in models() if "kv_lora_rank" not in model})
EXPERTS = sorted({layer for model in models() if "num_experts" in model for layer in _expert_layers(model)})


def wanted(card: str) -> Iterator[Line]:
    splits = partial(_splits, card)
    both_ways = sorted({layer for n, k in WHOLE for layer in ((n, k), (k, n)) if is_aligned(layer)})
    yield from _sixteen_bit(card, ALIGNED, "nt")
    yield from _odd_layers()
    yield from _single_outputs()
    yield from splits(ALIGNED, MIB, _fp8_variants())
    yield from _sixteen_bit(card, both_ways, "nn")
    yield from _attention(batches=(1, 2), length=2048)
    yield from _experts()
    yield from _weight_gradients()
    yield from _tf32()
    yield from splits(ALIGNED, 32 * MIB, _fp8_variants()[:14])
    yield from splits(ALIGNED, 32 * MIB, [Variant.of_mm(fmt, bias=True) for fmt in HALVES])
    yield from splits(GPT2, 32 * MIB, [Variant.of_mm(fmt, bias=True, layout="nn") for fmt in HALVES])
    yield from _attention(batches=(4, 8), length=1024)
    yield from _odd_pairs()
    yield from _small_calls()
    yield from _attention_gradients()
    pairs = set(product({n for n, _ in ALIGNED}, {k for _, k in ALIGNED})) - {*ALIGNED}
    for pair in sorted(pairs, key=_cost):
        yield from _sixteen_bit(card, [pair], "nt")
        yield from splits([pair], MIB, USUAL_VARIANTS)


def _cost(pair: Layer) -> tuple[float, Layer]:
    """A line grows with K and shrinks with N. Its worth grows with the number of models that have those sizes."""
    n, k = pair
    return min(k, 12288) / n / sqrt(_popularity()[n] * _popularity()[k]), pair


@cache
def _popularity() -> Counter[int]:
    sizes = Counter[int]()
    for model, shards in product(models(), (1, 2, 4, 8)):
        sizes.update(dict.fromkeys(chain(*layers_of(model, shards)), 8 if shards == 1 else 1))
    return sizes


def _splits(card: str, layers: Iterable[Layer], workspace: int, variants: Iterable[Variant]) -> Iterator[Line]:
    """Aligned layers, up to the M from which they never split."""
    for variant, (n, k) in product(variants, layers):
        length = min(ceil_div(unsplit_from_outputs(k, variant, card, workspace), n) - 1, MAX_TOKENS)
        if length > 0 and (variant.scaling == "none" or n % 16 == k % 16 == 0):
            yield Line(workspace, variant, Shape(0, n, k), length, step=4 if variant.scaling.startswith("1x128") else 1)


def _sixteen_bit(card: str, layers: list[Layer], layout: str) -> Iterator[Line]:
    for fmt, bias in product(HALVES, (False, True)):
        yield from _splits(card, layers, MIB if bias else 32 * MIB, [Variant.of_mm(fmt, bias=bias, layout=layout)])


def _fp8_variants() -> list[Variant]:
    """Those that Transformer Engine calls come first."""
    blocks = [
        Variant(scaling, out=out) for out in ("bf16", "fp16", "fp32") for scaling in ("1x128,128x128", "1x128,1x128")
    ]
    gradients = [Variant(a="e5m2", fast=fast) for fast in (False, True)]
    rest = [Variant("1x128,128x128", bias=True), Variant("128x128,1x128")]
    rest += [each._replace(fast=fast) for fast in (False, True) for each in (Variant(b="e5m2"), Variant(out="e4m3"))]
    return [*USUAL_VARIANTS, *gradients, *blocks, *rest]


def _odd_layers() -> Iterator[Line]:
    """Mostly vocabularies, forward and backward. The kernel changes with M without end, so no bound applies."""
    for (n, k), fmt in product(ODD, HALVES):
        yield Line(32 * MIB, Variant.of_mm(fmt), Shape(0, n, k), MAX_TOKENS)
        yield Line(MIB, Variant.of_mm(fmt, bias=True), Shape(0, n, k), MAX_TOKENS // 2)
        yield Line(32 * MIB, Variant.of_mm(fmt, bias=True), Shape(0, n, k), 2048)
        yield Line(32 * MIB, Variant.of_mm(fmt, layout="nn"), Shape(0, k, n), 4096)
        yield Line(32 * MIB, Variant.of_mm(fmt, layout="tn"), Shape(n, k, 0), 4096)


def _odd_pairs() -> Iterator[Line]:
    for n, k, fmt, bias in product(VOCABULARIES, HIDDEN, HALVES, (False, True)):
        yield Line(MIB if bias else 32 * MIB, Variant.of_mm(fmt, bias=bias), Shape(0, n, k), 1024)


def _small_calls() -> Iterator[Line]:
    """Classifiers' heads, and the sizes of a first experiment."""
    for n, k, fmt, bias in product((2, 3, 4, 5, 10), (64, 128, 256, *HIDDEN), HALVES, (False, True)):
        yield Line(MIB if bias else 32 * MIB, Variant.of_mm(fmt, bias=bias), Shape(0, n, k), 512)
    for fmt, bias, layout in product((*HALVES, "tf32"), (False, True), ("nt", "nn")):
        for n, k in product(range(1 + bias, SMALL + 1), repeat=2):
            yield Line(MIB if bias else 32 * MIB, Variant.of_mm(fmt, bias=bias, layout=layout), Shape(0, n, k), SMALL)


def _single_outputs() -> Iterator[Line]:
    """Gates and reward heads."""
    for fmt, hidden in product(HALVES, HIDDEN):
        yield Line(32 * MIB, Variant.of_mm(fmt, layout="nn"), Shape(0, 1, hidden), MAX_TOKENS // 4)


def _weight_gradients() -> Iterator[Line]:
    """K is the number of tokens here."""
    for fmt, (n, k) in product(HALVES, filter(is_aligned, WHOLE)):
        if n * k <= 4 * MIB:
            yield Line(32 * MIB, Variant.of_mm(fmt, layout="tn"), Shape(n, k, 0), MAX_TOKENS, step=64)


def _attention(batches: tuple[int, ...], length: int) -> Iterator[Line]:
    """The two `bmm` of attention written out, for a whole prompt and for one new token."""
    stacks = sorted({(batch * heads, dim) for batch, (heads, dim) in product(batches, HEADS)})
    for (stack, dim), fmt, m in product(stacks, HALVES, (0, 1)):
        for layout, n, k in (("nt", 0, dim), ("nn", 0, dim), ("nn", dim, 0)):
            yield Line(32 * MIB, Variant.of_mm(fmt, layout=layout), Shape(m, n, k, stack), length)


def _attention_gradients() -> Iterator[Line]:
    """Those that no forward call has the shape of."""
    stacks = sorted({(batch * heads, dim) for batch, (heads, dim) in product((1, 2, 4, 8), HEADS)})
    for (stack, dim), fmt in product(stacks, HALVES):
        for layout, m, n in (("tn", 0, dim), ("nt", 0, dim), ("tn", dim, 0)):
            yield Line(32 * MIB, Variant.of_mm(fmt, layout=layout), Shape(m, n, 0, stack), 1024)


def _experts() -> Iterator[Line]:
    """transformers decodes a mixture of experts as a stack of weights times a stack of columns."""
    for fmt, (n, k), stack in product(HALVES, EXPERTS, [*range(1, 128), *range(128, 1025, 2)]):
        yield Line(32 * MIB, Variant.of_mm(fmt, layout="tt"), Shape(0, n, k, stack), 1)


def _tf32() -> Iterator[Line]:
    for (length, step), (n, k) in product(((1024, 1), (MAX_TOKENS // 2, 64)), WHOLE):
        yield Line(32 * MIB, Variant.of_mm("tf32"), Shape(0, n, k), length, step)
        yield Line(MIB, Variant.of_mm("tf32", bias=True), Shape(0, n, k), length, step)
        if max(n, k) > 6400 and is_aligned((n, k)):  # only small models are trained in tf32
            continue
        yield Line(MIB, Variant.of_mm("tf32", bias=True, layout="nn"), Shape(0, n, k), length, step)  # as in GPT-2
        yield Line(32 * MIB, Variant.of_mm("tf32", layout="nn"), Shape(0, k, n), length, step)
        if step > 1:
            yield Line(32 * MIB, Variant.of_mm("tf32", layout="tn"), Shape(n, k, 0), length, step)
