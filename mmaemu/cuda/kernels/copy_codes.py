"""The record of copy_codes.cu."""

from mmaemu.cuda.launch import Operation
from mmaemu.cuda.structs import INT, Struct
from mmaemu.cuda.views import EXTENT, STRIDED

_ARGUMENTS = Struct("CopyCodesArguments", extent=EXTENT, x=STRIDED, out=STRIDED, size=INT)
COPY_CODES = Operation("copy_codes", _ARGUMENTS, prebuilt=True)
