"""Planning GPU launches with no GPU, and reading their arguments back."""

import struct
from contextlib import nullcontext

from mmaemu.cuda import DeviceInfo, launch, modules, program
from mmaemu.cuda.modules import Gpu
from mmaemu.cuda.structs import Enum, PerCall, Repeated, Struct

NO_GPU = Gpu(0, "")


def without_a_driver(monkeypatch):
    """A launch's function is then its kernel's name."""
    for module in (launch, program):
        monkeypatch.setattr(module, "function", lambda source, entry, gpu: entry)
    monkeypatch.setattr(modules, "device_info", lambda index: DeviceInfo(0, "H100", 90, 132, 227 << 10, 13000, True))
    monkeypatch.setattr(launch, "on_device", nullcontext)


def fields_of(launched, arguments):
    packer, pieces, gaps = launched.argument
    data = packer.pack(*pieces)
    per_call = {8 * (gap // 2) + sum(map(len, pieces[:gap:2])): PerCall(*rest) for gap, *rest in gaps}

    def read(kind, offset):
        if isinstance(kind, Struct):
            return {key: read(field, offset + kind.offsets[key]) for key, field in kind.fields.items()}
        if isinstance(kind, Repeated):
            return [read(kind.item, offset + index * kind.item.size) for index in range(kind.count)]
        number = per_call.get(offset) or struct.unpack_from(kind.code, data, offset)[0]
        return list(kind.members)[number] if isinstance(kind, Enum) else number

    return read(arguments, 0)
