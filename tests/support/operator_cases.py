"""Seeded calls of torch's operators, to be made once natively on a card and once under emulation.

`run(name, seed, device)` gives a call's results. Inputs come from NumPy's frozen stream, the same on every machine.
"""

import hashlib
import math
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
SPECIAL = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, -1e-40, 3e38, -3e38, 6e-8, 65504, 0.5, 2, -3], "f4")


class Draw:
    """The random choices of one case. The seed picks the dtype in turn."""

    def __init__(self, name, seed, device):
        self.rng = np.random.RandomState(zlib.crc32(f"{name} {seed}".encode()))
        self.dtype, self.device = FLOATS[seed % 3], device

    def pick(self, *options):
        return options[self.rng.randint(len(options))]

    def size(self, most):
        """From 1 to `most`, evenly in its number of digits, and often a round number."""
        n = self.rng.randint(1, 1 + max(1, most >> self.rng.randint(most.bit_length())))
        step = self.pick(1, 1, 4, 8, 64)
        return int(n // step * step or n)

    def put(self, values, dtype=None):
        """Narrowed by cutting bits or by NumPy, so that no conversion of torch's decides an input."""
        values, dtype = np.array(values, "f4"), dtype or self.dtype
        if dtype == torch.bfloat16:
            return torch.from_numpy((values.view("i4") >> 16).astype("i2")).view(dtype).to(self.device)
        with np.errstate(all="ignore"):
            return torch.from_numpy(values.astype("f2") if dtype == torch.float16 else values).to(self.device)

    def normal(self, *shape, spread=1.0, centre=0.0, dtype=None):
        return self.put(self.rng.standard_normal(shape) * spread + centre, dtype)

    def wild(self, dtype=None, second=False):
        """Special values, in all pairs with a `second` draw, then arbitrary bits, then ordinary values."""
        special = np.tile(SPECIAL, len(SPECIAL)) if second else np.repeat(SPECIAL, len(SPECIAL))
        bits = self.rng.randint(0, 1 << 32, 768, "u4").view("f4")
        return self.put(np.concatenate([special, bits, (self.rng.standard_normal(7168) * 3).astype("f4")]), dtype)

    def every(self):
        """All codes of a 16-bit dtype after the wild ones."""
        if self.dtype == torch.float32:
            return self.wild()
        codes = torch.from_numpy(np.arange(1 << 16).astype("i2")).view(self.dtype)
        return torch.cat([self.wild(), codes.to(self.device)])

    def tied(self, *shape):
        """Few distinct values, now and then with NaN and both zeros."""
        values = self.rng.randint(-3, self.pick(1, 4, 50), shape).astype("f4")
        if self.pick(0, 0, 1):
            values = np.where(self.rng.rand(*shape) < 0.2, self.rng.choice(SPECIAL, shape), values)
        return self.put(values)

    def integers(self, most, *shape):
        return torch.from_numpy(self.rng.randint(0, most, shape, "i8")).to(self.device)

    def number(self):
        return self.pick(3, 0.044715, -1.7, 50.0, 11.313708498984761, 1e-6, 70000, float(self.rng.standard_normal()))

    def cancelling(self, *shape):
        """Large terms of both signs, so that the order of additions shows even in a 16-bit sum."""
        return self.put(self.rng.standard_normal(shape) * 0.01 + self.rng.randint(-1, 2, shape) * 256)

    def rows(self, longest, most=1 << 20, **spread):
        """A matrix that sometimes starts at an odd address."""
        n = self.size(longest)
        m, skip = self.size(max(1, min(most // n, 4096))), self.pick(0, 0, 0, 0, 1, 2, 4)
        return self.normal(m * n + skip, **spread)[skip:].view(m, n)

    def strided(self):
        """A tensor of up to four axes, perhaps sliced and permuted, and some of its axes."""
        shape, left = [], 1 << 20
        for _ in range(self.pick(1, 2, 2, 3, 3, 4)):
            shape.append(self.size(left))
            left //= shape[-1]
        x = self.cancelling(*self.rng.permutation(shape))
        if self.pick(0, 0, 1):
            x = x[..., min(self.pick(0, 1, 4), x.shape[-1] - 1) :: self.pick(1, 1, 2)]
        if self.pick(0, 0, 1):
            x = x.permute(*self.rng.permutation(x.ndim))
        return x, [int(axis) for axis in self.rng.permutation(x.ndim)[: self.pick(1, 1, 1, 2, 4)]]


def _norm(d, function, bias):
    x = d.rows(20000, spread=d.pick(1, 30), centre=d.pick(0, 5))
    n = x.shape[-1]
    affine = [d.pick(None, *[d.normal(n)] * 3) for _ in range(1 + bias)]
    return function(x, [n], *affine, d.pick(1e-5, 1e-6))


def _softmax(d, function, shortest=0, longest=2048):
    x = d.rows(longest, spread=d.pick(1, 4))
    if x.shape[-1] < shortest:
        x = d.normal(d.size(5), shortest + x.shape[-1], spread=3)
    if d.pick(0, 0, 1):
        x = x.masked_fill(d.integers(4, *x.shape) == 0, -math.inf)
    return function(x, -1, dtype=d.pick(None, torch.float32))


def _topk(d, longest):
    x = d.tied(d.size(300 if longest < 1000 else 4), d.size(longest))
    return x.topk(d.size(min(x.shape[-1], 200)), largest=d.pick(True, True, False), sorted=d.pick(True, True, False))


def _index_add(d):
    m, n = d.size(300), d.size(300)
    index = torch.from_numpy(d.rng.permutation(m)[: d.size(m)]).to(d.device)
    return d.normal(m, n).index_add_(0, index, d.normal(len(index), n))


def _outer(d):
    batch, m, n = d.size(4), d.size(128), d.size(4096)
    frequencies = d.normal(1, m, 1, dtype=torch.float32).abs().expand(batch, m, 1)
    return frequencies @ d.integers(d.pick(3, 5000), batch, 1, n).float()


def _bytes(x):
    return x.contiguous().view(torch.uint8)


def _copies(d):
    """Special values through everything that only moves them."""
    x, rows, mask = d.wild()[:1024].view(32, 32), d.integers(32, d.size(50)), d.integers(2, 32, 32) == 1
    picks, order = d.integers(32, 32, 5), torch.from_numpy(d.rng.permutation(32)).to(d.device)
    return (
        *(x.clone(), x.t().contiguous(), x[rows], x[mask], x.index_select(1, rows), F.embedding(rows, x)),
        *(x.gather(1, picks), x.gather(0, rows[:, None].expand(-1, 32)), x.masked_select(mask), x.repeat(2, 3)),
        *(x.masked_fill(mask, -1.7), x.masked_scatter(mask, x.t()), x.index_fill(0, rows, 0.3), x.flip(0)),
        *(x.roll(3, 1), x.tril(), x.triu(1), F.pad(x, (1, 2), value=0.1), x.repeat_interleave(order, 0)),
        *(torch.cat([x, x.t()]), torch.stack([x, x]), torch.where(mask, x, x.t()), torch.where(mask, x, 0.3)),
        *(torch.cat([x, x.float()]), torch.stack([x, x.half()]), torch.where(mask, x, x.t().bfloat16())),
        *(x.index_put((order,), x.t()), x.index_copy(0, order, x), x.scatter(1, order.expand(32, -1), x)),
        *(x.scatter(1, picks, 0.3), torch.empty_like(x).copy_(x.t().half()), *x.unsafe_split(20)),
        *(*x.unsafe_split_with_sizes([1, 31]), torch.ops.aten._unsafe_index(x, [rows])),
    )


def _constants(d):
    x, value, like = (
        d.normal(3, 5),
        d.pick(0.1, -1.7, 65000, 1 + 2**-8 + 2**-30),
        {"dtype": d.dtype, "device": d.device},
    )
    return (
        *(torch.zeros(3, **like), torch.ones(3, **like), torch.full((3,), value, **like), torch.eye(3, **like)),
        *(torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, value), torch.scalar_tensor(value, **like)),
        *(x.new_zeros(2), x.new_ones(2), x.new_full((2,), value), x.new_empty(2).fill_(value), x.clone().zero_()),
    )


def _predicates(d):
    x, y, mask = d.wild(), d.wild(second=True), d.integers(9, 64, 8) > 0
    return (
        *(f(x, other) for f in (torch.ne, torch.le, torch.gt, torch.ge) for other in (y, d.number())),
        *(f(x) for f in (torch.isnan, torch.isinf, torch.isposinf, torch.isneginf, torch.logical_not, torch.nonzero)),
        *(f(x, y) for f in (torch.logical_and, torch.logical_or, torch.logical_xor)),
        *(x.count_nonzero(), mask.any(0), mask.all(1), x.all(), torch.tensor([x.equal(x), mask.equal(mask)])),
    )


def _integer_work(d):
    x, y = d.integers(200, 40, d.size(50)) - 100, d.integers(9, 40, 1) + 1
    flat, bounds = x.flatten(), torch.arange(-90, 90, 7, device=d.device)
    return (
        *(x + y, 3 - x, x * y, x // y, x % y, x.fmod(y), x / y, x**2, -x, x.abs(), x.sign(), x.clamp(-3, 9)),
        *(x & y, x | y, x ^ y, ~x, x.sum(1), x.cumsum(1), y.cumprod(0), y.prod(), x.max(), x.min(), x.amin(0)),
        *(*x.min(1), torch.isin(x, y), (flat + 100).bincount(), torch.searchsorted(bounds, x), x.unique()),
        *(torch.bucketize(x, bounds), flat.unique_consecutive(), x.scatter_add(0, y, x), x.index_add(0, y[:, 0], x)),
    )


def _in_place(d):
    x, y, out = d.wild(), d.wild(d.pick(*FLOATS), True), torch.empty(0, dtype=d.dtype, device=d.device)
    results = (x.clone().add_(y), x.clone().mul_(d.number()), x.clone().div_(y), F.silu(x.clone(), inplace=True))
    return (*results, torch.exp(x, out=out), x.clone().clamp_(max=0.5))


def _no_axes(d):
    x, y = d.normal(999), d.normal(999, dtype=d.pick(*FLOATS))
    return x / y.sum(), x * y[3], y.abs().max() - x, x ** y[0], x.maximum(y[1]), y.mean() / 3, x < y[2], x[0] * y[0]


def _few_elements(d):
    one, none = d.put([-0.0])[0], d.normal(3, 0)
    return one.sum(), one.sum(0), one.mean(-1, True), one.softmax(0), none.sum(1), none.mean(1), none.mean(), none.exp()


def _rows_of_nan(d):
    x = d.wild()[:1024].view(-1, d.pick(4, 16))
    return x.sum(1), x.mean(0), x.softmax(1), x.log_softmax(1), F.layer_norm(x, x.shape[1:]), F.rms_norm(x, x.shape[1:])


UNARY = {
    **{name: getattr(torch, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf", "rsqrt")},
    **{name: getattr(torch, name) for name in ("sqrt", "reciprocal", "sigmoid", "relu", "neg", "abs")},
    **{name: getattr(torch, name) for name in ("floor", "ceil", "round", "trunc")},
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "to_float32": lambda x: x.float(),
    "to_bfloat16": lambda x: x.bfloat16(),
    "to_float16": lambda x: x.half(),
    "to_float64": lambda x: x.double(),
    "to_integers": lambda x: (x := x.masked_fill(~(x.abs() < 127), 0)).long() + x.int() + x.to(torch.int8),
    "from_float64": lambda x: x.double().to(x.dtype),
    "from_e4m3": lambda x: _bytes(x).view(torch.float8_e4m3fn).to(x.dtype),
    "from_e5m2": lambda x: _bytes(x).view(torch.float8_e5m2).to(x.dtype),
    "from_integers": lambda x: x.view(torch.int32).to(x.dtype),
    "to_bool": lambda x: x.bool(),
    "to_e4m3": lambda x: x.to(torch.float8_e4m3fn),
    "to_e5m2": lambda x: x.to(torch.float8_e5m2),
    "clamp": lambda x: x.clamp(-1.7, 0.0),
    "clamp_min": lambda x: x.clamp_min(0.0),
    "clamp_max": lambda x: x.clamp_max(0.3),
    "power_of_number": lambda x: 10000.0**x,
    **{f"power_{n}": lambda x, n=n: x**n for n in (0, 1, 2, 3.0, 0.5, -0.5, -1, -2, 1.7, 4)},
}
BINARY = {name: getattr(torch, name) for name in ["add", "sub", "mul", "div", "pow", "maximum", "minimum", "lt", "eq"]}

CASES = {
    **{name: lambda d, f=f: f(d.every()) for name, f in UNARY.items()},
    **{name: lambda d, f=f: f(d.wild(), d.wild(second=True)) for name, f in BINARY.items()},
    **{f"{name}_mixed": lambda d, f=f: f(d.wild(), d.wild(d.pick(*FLOATS), True)) for name, f in BINARY.items()},
    **{f"{name}_integers": lambda d, f=f: f(d.wild(), d.integers(3000, 8192)) for name, f in BINARY.items()},
    **{
        f"{name}_number": lambda d, f=BINARY[name]: f(d.wild(), d.number())
        for name in ("add", "sub", "mul", "div", "lt", "eq")
    },
    "number_sub": lambda d: d.number() - d.wild(),
    "number_div": lambda d: d.number() / d.wild(),
    "integers_div_number": lambda d: d.integers(1 << 26, 4096) / d.number(),
    "add_alpha": lambda d: torch.add(d.wild(), d.wild(second=True), alpha=d.number()),
    "sub_alpha": lambda d: torch.sub(d.wild(), d.wild(second=True), alpha=d.number()),
    "add_number_alpha": lambda d: torch.add(d.wild(), d.number(), alpha=d.number()),
    "arange": lambda d: torch.arange(d.pick(0, 0.3), 900, d.pick(1, 2, 0.7), dtype=d.dtype, device=d.device),
    "sum_rows": lambda d: d.rows(1 << 19).sum(-1, dtype=torch.float32),
    "mean_rows": lambda d: d.rows(20000).mean(-1, keepdim=True),
    "sum": lambda d: torch.sum(*d.strided(), dtype=d.pick(None, torch.float32, torch.float32)),
    "mean": lambda d: torch.mean(*d.strided(), dtype=d.pick(None, torch.float32, torch.float32)),
    "sum_experts": lambda d: d.cancelling(d.size(200), d.pick(2, 4, 6, 8, 10), d.size(4096)).sum(1),
    "layer_norm": lambda d: _norm(d, torch.native_layer_norm, True),
    "rms_norm": lambda d: _norm(d, F.rms_norm, False),
    "softmax": lambda d: _softmax(d, torch.softmax),
    "log_softmax": lambda d: _softmax(d, torch.log_softmax),
    "softmax_long": lambda d: _softmax(d, torch.softmax, 1024, 16384),
    "log_softmax_long": lambda d: _softmax(d, torch.log_softmax, 1024, 16384),
    "softmax_vocabulary": lambda d: _softmax(d, torch.softmax, 10000, 262144),
    "log_softmax_vocabulary": lambda d: _softmax(d, torch.log_softmax, 10000, 262144),
    "softmax_inner": lambda d: d.normal(d.size(20), d.size(600), 1 + d.size(80)).softmax(1),
    "argmax": lambda d: d.tied(d.size(8), d.size(100000)).argmax(-1),
    "argmin": lambda d: d.tied(d.size(100), d.size(1000)).argmin(d.pick(0, 1, None)),
    "max_dim": lambda d: d.tied(d.size(100), d.size(1000)).max(d.pick(0, 1)),
    "amax": lambda d: d.tied(d.size(100), d.size(1000)).amax(d.pick(0, 1)),
    "topk": lambda d: _topk(d, 512),
    "topk_long": lambda d: _topk(d, 200000),
    "sort": lambda d: d.tied(d.size(8), d.size(d.pick(40, 300, 9000))).sort(descending=d.pick(False, True)),
    "sort_stable": lambda d: d.tied(d.size(8), d.size(300)).sort(stable=True, descending=d.pick(False, True)),
    "sort_integers": lambda d: d.integers(d.pick(4, 16), d.size(d.pick(40, 9000))).sort(),
    "histc": lambda d: torch.histc(d.integers(60, d.size(5000)).float(), 60, 0, 59),
    "index_add": _index_add,
    "outer": _outer,
    "copies": _copies,
    "few_elements": _few_elements,
    "one_hot": lambda d: (*(x := d.integers(60, d.size(99), 4)).aminmax(), F.one_hot(x, 61)),
    "constants": _constants,
    "predicates": _predicates,
    "integer_work": _integer_work,
    "in_place": _in_place,
    "no_axes": _no_axes,
    "rows_of_nan": _rows_of_nan,
    "topk_wild": lambda d: d.wild()[128:1024].topk(d.pick(20, 100, 800), largest=d.pick(True, False)),
    "sort_wild": lambda d: d.wild()[:4096].view(-1, d.pick(16, 64, 256, 4096)).sort(descending=d.pick(True, False)),
    "max_wild": lambda d: (*d.wild().view(-1, 8).max(1), *d.wild().view(8, -1).min(0)),
}


def run(name, seed, device="cpu"):
    """The bytes of each of the case's results."""
    with torch.no_grad():
        results = CASES[name](Draw(name, seed, device))
    results = results if isinstance(results, tuple) else (results,)
    return [r.cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy() for r in results]


def require_hopper():
    card = torch.cuda.get_device_properties(0)
    if (card.major, card.multi_processor_count) != (9, 132) or not torch.__version__.startswith("2.11."):
        pytest.skip("needs torch 2.11 on an H100 SXM or an H200")


def digest(results):
    return hashlib.sha256(b"".join(r.tobytes() for r in results)).hexdigest()[:12]
