"""The record of too_many.cu."""

from mmaemu.cuda.launch import Operation
from mmaemu.cuda.structs import ADDRESS, I64, INT, U32, Struct
from mmaemu.cuda.views import EXTENT, STRIDED

_ARRAYS = {"extent": EXTENT, "x": STRIDED, "start": STRIDED, "found": ADDRESS, "step": I64}
_ARGUMENTS = Struct("TooManyArguments", **_ARRAYS, length=INT, size=INT, group=INT, most=INT, magnitude=U32, limit=U32)
TOO_MANY = Operation("too_many", _ARGUMENTS)
