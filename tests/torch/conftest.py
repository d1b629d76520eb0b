import sys

import pytest


@pytest.fixture(autouse=True)
def nothing_left_over():
    yield
    if torch := sys.modules.get("torch"):
        torch.compiler.reset()
        assert torch._C._len_torch_function_stack() == 0
        assert torch.autograd.is_multithreading_enabled()
