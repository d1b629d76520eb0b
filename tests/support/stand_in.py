"""A pretend GPU for the conformance tools: its instructions are the reference, with a fault where a test wants one."""

from dataclasses import fields

import numpy as np

import mmaemu
from mmaemu import cuda
from mmaemu.cuda import oracle
from mmaemu.cuda.instructions import every_instruction, model_of


class StandIn:
    def __init__(self, monkeypatch, keep=lambda instruction: True):
        self.fault = lambda instruction, a, b, c, d: d
        self.compared = []
        offered = tuple(filter(keep, every_instruction(90)))
        facts = {field.name: 0 for field in fields(cuda.DeviceInfo)} | {"name": "Stand-in", "arch": 90}
        monkeypatch.setattr(cuda, "device_info", lambda index=0: cuda.DeviceInfo(**facts))
        monkeypatch.setattr(oracle, "instructions", lambda index=0: offered)
        for name in ("run", "compare", "compare_every_c", "compare_varied"):
            monkeypatch.setattr(oracle, name, getattr(self, name))
        monkeypatch.setattr("mmaemu.conformance.instructions.SIDE", 8)

    def model(self, instruction, a, b, c, sparse=False):
        options = {"acc_dtype": instruction.acc.dtype, "in_format": (instruction.a, instruction.b), "sparse": sparse}
        preset = model_of(instruction.name, mmaemu.PRESETS[instruction.preset], instruction.a)
        return mmaemu.matmul(a, b, c, preset=preset, backend="reference", **options)

    def run(self, instruction, a, b, c=None):
        return self.fault(instruction, a, b, c, self.model(instruction, a, b, c, instruction.sparse))

    def compare(self, instruction, a, b, c):
        self.compared.append((a, b))
        if a.shape[-2] == 256:  # every pair of codes: too slow for the reference, so one place stands for all
            a, b, c = a[0, :4], b[0], c[:4]
        want = self.model(instruction, a, b, c)
        got = self.fault(instruction, a, b, c, want.copy())
        places = np.argwhere(got.view(instruction.acc.code_dtype) != want.view(instruction.acc.code_dtype))
        cases = ((a[[row]], b[:, [column]], c[[row]][:, [column]]) for row, column in places)
        return oracle.Differences(want.size, len(places), next(cases, None))

    def compare_varied(self, instruction, a, b, c, copies, seeds):
        found = self.compare(instruction, a, b, c)
        return found._replace(outputs=found.outputs * copies**2 * len(seeds))

    def compare_every_c(self, instruction, a, b):
        codes = np.arange(len(a) * b.shape[1], dtype=instruction.acc.code_dtype).reshape(len(a), -1)
        return self.compare(instruction, a, b, codes.view(instruction.acc.dtype))
