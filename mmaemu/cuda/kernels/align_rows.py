"""The record of align_rows.cu."""

from mmaemu.cuda.launch import Operation
from mmaemu.cuda.structs import INT, Struct
from mmaemu.cuda.views import EXTENT, STRIDED

_ARGUMENTS = Struct("AlignRowsArguments", extent=EXTENT, codes=STRIDED, out=STRIDED, size=INT)
ALIGN_ROWS = Operation("align_rows", _ARGUMENTS, prebuilt=True)
