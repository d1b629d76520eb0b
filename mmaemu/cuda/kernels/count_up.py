"""The record of count_up.cu."""

from mmaemu.cuda.launch import Operation
from mmaemu.cuda.structs import INT, U32, Struct
from mmaemu.cuda.views import EXTENT, STRIDED

_ARGUMENTS = Struct("CountUpArguments", extent=EXTENT, out=STRIDED, size=INT, first=U32)
COUNT_UP = Operation("count_up", _ARGUMENTS, prebuilt=True)
