"""Telling which arithmetic a torch matmul took. Importing this imports torch."""

import pytest
import torch

import mmaemu

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def coarse(bits):
    """A preset so rough that no real device agrees with it, even after rounding to bfloat16."""
    unit = mmaemu.Unit(("e4m3", "bf16", "fp16", "tf32"), mmaemu.Aligned(block=8, aligned_bits=bits, result_bits=bits))
    return mmaemu.Preset(f"coarse-{bits}", [unit])


A, B = coarse(4), coarse(6)


def block(preset, **options):
    return mmaemu.emulate(preset, split_k=1, **options)


def values(*shape, dtype=torch.bfloat16, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(device, dtype)


def product(a, b, bias=None, preset=A, **options):
    return mmaemu.mm(a.detach(), b.detach(), bias, preset=preset, split_k=1, **options)


def in_force(device="cpu"):
    """A, B or None: the preset that a matmul gets here."""
    a, b = values(8, 32, device=device), values(32, 8, device=device, seed=1)
    got = a @ b
    return next((preset for preset in (A, B) if torch.equal(got, product(a, b, preset=preset))), None)
