"""The record of compare.cu."""

from mmaemu.cuda.launch import Operation
from mmaemu.cuda.structs import ADDRESS, INT, Struct
from mmaemu.cuda.views import EXTENT, STRIDED

_ARGUMENTS = Struct("CompareArguments", extent=EXTENT, x=STRIDED, y=STRIDED, tally=ADDRESS, size=INT)
COMPARE = Operation("compare", _ARGUMENTS, prebuilt=True)
