"""A pretend GPU for the conformance tools: its instructions are the reference, with a fault where a test wants one."""

from dataclasses import fields

import numpy as np

import mmaemu
from mmaemu import cuda
from mmaemu.cuda import oracle
from mmaemu.cuda.instructions import instructions_of


class StandIn:
    def __init__(self, monkeypatch, keep=lambda instruction: True):
        self.fault = lambda instruction, a, b, c, d: d
        self.compared = []
        offered = tuple(filter(keep, instructions_of(90)))
        facts = {field.name: 0 for field in fields(cuda.DeviceInfo)} | {"name": "Stand-in", "arch": 90}
        monkeypatch.setattr(cuda, "device_info", lambda index=0: cuda.DeviceInfo(**facts))
        monkeypatch.setattr(oracle, "instructions", lambda index=0: offered)
        for name in ("run", "compare", "compare_every_c"):
            monkeypatch.setattr(oracle, name, getattr(self, name))
        monkeypatch.setattr("mmaemu.conformance.instructions.SIDE", 8)

    def model(self, instruction, a, b, c):
        options = {"acc_dtype": instruction.acc.dtype, "in_format": (instruction.a, instruction.b)}
        return mmaemu.matmul(a, b, c, preset=instruction.preset, backend="reference", **options)

    def run(self, instruction, a, b, c=None):
        return self.fault(instruction, a, b, c, self.model(instruction, a, b, c))

    def compare(self, instruction, a, b, c=None):
        self.compared.append((a, b))
        if a.shape[-2] == 256:  # every pair of codes: too slow for the reference, so two places stand for all
            a, b = a[:2, :4], b[:2]
            c = c[:4]
        want = self.model(instruction, a, b, c)
        got = self.fault(instruction, a, b, c, want.copy())
        places = np.argwhere(got.view(instruction.acc.code_dtype) != want.view(instruction.acc.code_dtype))
        return oracle.Differences(want.size, len(places), tuple(places[0].tolist()) if len(places) else None)

    def compare_every_c(self, instruction, a, b):
        codes = np.arange(len(a) * b.shape[1], dtype=instruction.acc.code_dtype).reshape(len(a), -1)
        outputs, count, first = self.compare(instruction, a, b, codes.view(instruction.acc.dtype))
        return oracle.Differences(outputs, count, first and (int(codes[first]), *first))
