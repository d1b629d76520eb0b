"""Attention calls described by a few numbers and a seed, so that a recording need only keep a hash of the result."""

import hashlib
import json
import random
from dataclasses import replace

import ml_dtypes
import numpy as np

from mmaemu.library.attention import choose, described
from mmaemu.ops.attention import execute
from mmaemu.plans.attention import AttentionOperands
from tests.support import ROOT

RECORDED = json.loads((ROOT / "tests" / "data" / "hopper_attention.json").read_text())

# By a call's "attention", which names torch's setting: the kernels that this leaves, or None for all.
SETTINGS = {"default": None, "deterministic": ("flash", "efficient"), "flash": ("flash",), "efficient": ("efficient",)}
MASKS = ("padded/bool", "window/bool", "rows/bool", "padded/min", "rows/min", "padded/-inf", "all/bias", "random/bias")
SPECIALS = ("tiny", "huge", "steep", "vast", "zeros", "q:inf", "q:nan", "k:inf", "k:-inf", "k:nan", "v:inf", "v:nan")
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def operands(call):
    """q, k, v and the mask, as NumPy arrays."""
    rng = np.random.RandomState(call["seed"])  # NumPy keeps this stream frozen
    dtype = DTYPES[call["dtype"]]
    shapes = (
        (call["heads"], call["queries"], call["dim"]),
        (call["kv_heads"], call["keys"], call["dim"]),
        (call["kv_heads"], call["keys"], call.get("value_dim", call["dim"])),
    )
    q, k, v = (np.float32(rng.standard_normal((call["batch"], *shape)) * call["spread"]) for shape in shapes)
    with np.errstate(over="ignore"):
        if "special" in call:
            _plant(call["special"], q, k, v, rng, ml_dtypes.finfo(dtype))
        return q.astype(dtype), k.astype(dtype), v.astype(dtype), _mask(call, rng, dtype) if "mask" in call else None


def _plant(special, q, k, v, rng, limits):
    if special == "tiny":
        v *= float(limits.smallest_normal)
    elif special == "huge":
        v *= float(limits.max) / 8
    elif special == "steep":  # scores far apart, and values large enough to show the smallest weights
        q *= 12
        v *= np.float32(2) ** rng.randint(limits.minexp, limits.maxexp - 4, v.shape) * (rng.rand(*v.shape) < 0.05)
    elif special == "vast":
        q *= float(limits.max) ** 0.5 / 8
        k *= float(limits.max) ** 0.5 / 2
    elif special == "zeros":
        q[:, :, ::3] = 0
        v[..., ::2] = -0.0
        v[..., 1::4] = -float(limits.smallest_subnormal) * (rng.rand(*v[..., 1::4].shape) < 0.1)
    else:  # "k:inf": a few of that value in that operand
        name, value = special.split(":")
        target = {"q": q, "k": k, "v": v}[name].reshape(-1)
        target[rng.randint(0, target.size, 3)] = float(value)


def _mask(call, rng, dtype):
    """`mask` is "pattern/fill", and `mask_axes` names the axes of "bhqk" that are not broadcast."""
    pattern, fill = call["mask"].split("/")
    sizes = dict(zip("bhqk", (call["batch"], call["heads"], call["queries"], call["keys"]), strict=True))
    shape = [size if axis in call["mask_axes"] else 1 for axis, size in sizes.items()]
    key = np.arange(shape[3])
    age = np.arange(shape[2])[:, None] + shape[3] - shape[2] - key
    keep = {
        "all": lambda: True,
        "random": lambda: rng.rand(*shape) < 0.7,
        "causal": lambda: age >= 0,
        "window": lambda: (age >= 0) & (age < rng.randint(1, shape[3] // 2 + 2)),
        "padded": lambda: (age >= 0) & (key >= rng.randint(0, shape[3], (shape[0], 1, 1, 1))),
        "rows": lambda: rng.rand(*shape[:3], 1) < 0.6,
    }[pattern]()
    keep = np.broadcast_to(keep, shape)
    if fill == "bool":
        return keep.copy()
    if fill == "bias":
        return np.where(keep, np.float32(rng.standard_normal(shape) * 2), -np.inf).astype(dtype)
    return np.where(keep, 0, float(ml_dtypes.finfo(dtype).min if fill == "min" else fill)).astype(dtype)


def tensors(call, device="cpu"):
    """The operands as torch tensors. With "layout": "bthd", tokens lie outside heads in memory, as in most models."""
    import torch

    def tensor(x):
        if x is None or x.dtype == bool:
            return x if x is None else torch.from_numpy(x).to(device)
        return torch.from_numpy(x.view(np.int16)).view(getattr(torch, call["dtype"])).to(device)

    *qkv, mask = map(tensor, operands(call))
    if call.get("layout") == "bthd":
        qkv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv]
    return *qkv, mask


def random_call(seed, setting, dims, most_keys):
    """A call that has fixed bits under this setting."""
    rng = random.Random(f"{seed} {setting}")
    pick, keys = rng.choice, rng.randint(2, most_keys)
    queries = pick([1, 1, rng.randint(2, 9), rng.randint(2, 200), min(keys, 400)])
    keys = queries if queries == 400 else rng.randint(2, 128) if (setting, queries) == ("default", 1) else keys
    call = {"seed": seed, "attention": setting, "dtype": pick(list(DTYPES)), "spread": pick([1, 1.5, 4])}
    call |= {"batch": pick([1, 2, 3]), "kv_heads": pick([1, 2]), "queries": queries, "keys": keys, "dim": pick(dims)}
    call |= {
        "heads": call["kv_heads"] * (1 if setting == "efficient" else pick([1, 2, 3])),
        "layout": pick(["bthd", ""]),
    }
    call["causal"] = queries == keys or (setting != "flash" and rng.random() < 0.2)
    if setting != "flash" and rng.random() < 0.6:
        call |= {"mask": pick(MASKS), "mask_axes": pick(["bqk", "bqk", "bhqk", "qk", "bk"])}
    return call | pick([{}, {}, {"scale": rng.uniform(0.01, 1)}, {"special": pick(SPECIALS)}])


def planned(call, arrays, preset="hopper", **walk):
    """The call's recipe and plan, with these changes to its walk."""
    descriptions = described(AttentionOperands(*arrays))
    recipe, plan = choose(*descriptions, call["causal"], call.get("scale"), preset, SETTINGS[call["attention"]])
    return recipe, replace(plan, walk=replace(plan.walk, **walk))


def emulated(call, backend, preset="hopper", **walk):
    arrays = operands(call)
    return execute(planned(call, arrays, preset, **walk)[1], AttentionOperands(*arrays), backend)


def digest(codes):
    return hashlib.sha256(np.ascontiguousarray(codes).tobytes()).hexdigest()
