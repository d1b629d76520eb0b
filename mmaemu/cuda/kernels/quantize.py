"""The record of quantize.cu."""

from mmaemu.cuda.launch import Operation
from mmaemu.cuda.structs import DOUBLE, FORMAT, INT, Struct
from mmaemu.cuda.views import EXTENT, STRIDED

_ARGUMENTS = Struct(
    "QuantizeArguments",
    extent=EXTENT,
    x=STRIDED,
    scales=STRIDED,
    out=STRIDED,
    scale=DOUBLE,  # where there is no array of scales
    x_format=FORMAT,
    scales_format=FORMAT,
    out_format=FORMAT,
    ties_away=INT,
    saturate=INT,  # or else overflow to Inf, which the format must have
)
QUANTIZE = Operation("quantize", _ARGUMENTS, prebuilt=True)
