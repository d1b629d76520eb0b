"""The source that other GPUs compile, run on this one. Their tensor cores are replaced by a model of their preset."""

from dataclasses import replace

import numpy as np
import pytest

from mmaemu import generators
from mmaemu.cuda import device_info, program
from mmaemu.cuda.kernel import Kernel
from mmaemu.cuda.kernels.mma_sync import MMA_SYNC
from mmaemu.cuda.methods import kernels_of
from mmaemu.cuda.source import kernel_source
from tests.support import ROOT
from tests.support.gpu_cases import case, check
from tests.support.instructions import instruction

pytestmark = pytest.mark.gpu

ARCHS = {"turing": 75, "ampere": 80, "ada": 89, "rtx-blackwell": 120}
TARGETS = [("hopper", "e4m3"), ("ada", "e4m3"), ("hopper", "e5m2", "e4m3"), ("ada", "e5m2")]
ONE_COPY = ("? 2 : 1;", "? 2 : 0;")
FOUR_COPIES = ("? 2 : 1;", "? 2 : 2;")


def swap(text, old, new):
    assert old in text
    return text.replace(old, new)


@pytest.fixture
def become(monkeypatch):
    """Compile kernels as for that host, after any edits. Choices between equal instructions go no higher than ours."""

    def become(host, *edits):
        step, arch = instruction(host, "fp16").arithmetic.step, 10 * ARCHS[host]
        model = f"constexpr int kHostBlock = {step.block}, kHostAlignedBits = {step.aligned_bits}, "
        model += f"kHostFloor = {step.floor};\n{(ROOT / 'tests/support/mma_model.cuh').read_text()}"

        def source_for(kernel):
            source = kernel_source(kernel)
            text = swap(source.text, "#if __CUDA_ARCH__", f"#if {min(arch, 10 * device_info().arch)}")
            text = swap(text.replace("__CUDA_ARCH__", str(arch)), "void mma_bf16(", "void real_mma_bf16(")
            text = swap(text, "INLINE void mma_fp16(", f"{model}INLINE void real_mma_fp16(")
            for edit in edits:
                text = swap(text, *edit)
            return replace(source, text=text)

        monkeypatch.setattr(program, "kernel_source", source_for)

    return become


def from_generators(each):
    return lambda kernel: (case(each, name, 19, 80, 37) for name in generators.NAMES)


def every_pair_of_codes(each):
    """Each product up to a whole block of times, which is the most that a sum of powers can be above its top."""
    for count in (1, 16, 32):
        plan, operands = case(each, "finite_codes", 256, count, 256)
        every = np.repeat(np.arange(256, dtype=np.uint8)[:, None], count, axis=1)
        yield plan, operands._replace(a=every, b=every.T, c=None)


@pytest.mark.parametrize("host", ARCHS)
@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_the_model_gives_the_hosts_bits(become, host, name):
    if (host, name) == ("turing", "bf16") or device_info().arch < 80:
        pytest.skip("Turing has no bf16 instruction")
    become(host, ("instruction(tiles", f"mma_{name}(tiles"))
    each = instruction(host, name)
    smallest = Kernel(MMA_SYNC, each.arithmetic, MMA_SYNC.tiles(each.arithmetic, ARCHS[host])[-1])
    check([smallest], from_generators(each))


@pytest.mark.parametrize("spec", TARGETS, ids="_".join)
@pytest.mark.parametrize("host", ARCHS)
def test_tensor(become, host, spec):
    become(host)
    each = instruction(*spec)
    kernels = kernels_of("tensor", each.arithmetic, ARCHS[host])
    check(kernels[-1:], lambda kernel: every_pair_of_codes(each))
    check({"ampere": kernels, "rtx-blackwell": kernels[-2:]}.get(host, kernels[-1:]), from_generators(each))


@pytest.mark.parametrize("edit", [ONE_COPY, FOUR_COPIES], ids=["one", "four"])
def test_another_count_of_copies_gives_wrong_bits_on_ampere(become, edit):
    become("ampere", edit)
    each = instruction("hopper", "e4m3")
    with pytest.raises(AssertionError, match="differ"):
        check(kernels_of("tensor", each.arithmetic, 80)[-2:-1], from_generators(each))


@pytest.mark.parametrize("host", ["turing", "ampere"])
@pytest.mark.parametrize("spec", TARGETS[1:3], ids="_".join)
@pytest.mark.parametrize("family", ["fma", "plain"])
def test_the_kernels_on_cuda_cores(become, family, spec, host):
    become(host)
    each = instruction(*spec)
    check(kernels_of(family, each.arithmetic, ARCHS[host])[-1:], from_generators(each))


@pytest.mark.parametrize("spec", [("hopper", "bf16"), ("blackwell", "e2m1", "e2m1", "fp32", "ue4m3", 16)], ids=str)
def test_wide_as_an_a100_gets_it(become, spec):
    if device_info().arch < 80:
        pytest.skip("Turing has no float64 tensor cores")
    become("ampere")
    each = instruction(*spec)
    check(kernels_of("wide", each.arithmetic, 80)[::2], from_generators(each))
