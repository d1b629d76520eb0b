import copy

import pytest

import mmaemu
from mmaemu.testing import assert_bitwise_equal

torch = pytest.importorskip("torch")
ao = pytest.importorskip("torchao.quantization")

from tests.support.torch_blocks import values  # noqa: E402


@pytest.mark.parametrize("granularity", [ao.PerRow(), ao.PerTensor()], ids=str)
def test_float8_inference_needs_no_gpu_inside_a_block(granularity):
    plain, x = torch.nn.Sequential(torch.nn.Linear(256, 64, bias=False)).bfloat16(), values(5, 256)
    config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity, set_inductor_config=False)
    model = copy.deepcopy(plain)
    with mmaemu.emulate("H100") as run:
        ao.quantize_(model, config)
        got = model(x)
    assert run.calls == {"_scaled_mm": 1}
    a, w = ao.Float8Tensor.from_hp(x, granularity=granularity), model[0].weight
    assert_bitwise_equal(got, mmaemu.scaled_mm(a.qdata, w.qdata.t(), a.scale, w.scale.t(), None, None, x.dtype, True))
    if not torch.cuda.is_available():
        with pytest.raises(AssertionError, match="requires CUDA"):
            ao.quantize_(plain, config)
