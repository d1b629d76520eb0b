"""torch integration: `emulate`, the custom operators, and FP8 linear layers. Importing this imports torch."""

from mmaemu.torch.checkpoints import load_fp8
from mmaemu.torch.convert import convert_linears
from mmaemu.torch.emulation import emulate
from mmaemu.torch.experts import Fp8Experts
from mmaemu.torch.linear import Fp8Linear
from mmaemu.torch.options import encode_options
from mmaemu.torch.replaying import replay

__all__ = ["Fp8Experts", "Fp8Linear", "convert_linears", "emulate", "encode_options", "load_fp8", "replay"]
