"""What pyproject.toml puts into a wheel, and what it asks pip for."""

import ast
import re
import sys
import tomllib
from importlib import import_module

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETUPTOOLS = CONFIG["tool"]["setuptools"]


def source_files():
    for folder in SETUPTOOLS["package-dir"].values():
        yield from (path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)


def test_every_data_file_is_shipped():
    patterns = ["*.py", *SETUPTOOLS["package-data"]["*"]]
    assert [path for path in source_files() if not any(map(path.match, patterns))] == []


def test_every_import_is_declared_or_the_users_own():
    imported = set()
    for path in source_files():
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    declared = {re.match(r"\w+", requirement)[0] for requirement in CONFIG["project"]["dependencies"]}
    users_own = {"cupy", "dask", "hypothesis", "jax", "nvmath", "pytest", "torch", "triton"}
    users_own |= {"transformers", "huggingface_hub", "safetensors"}  # the first brings the others
    assert imported - sys.stdlib_module_names - declared - users_own == {"mmaemu"}


def test_cuda_is_left_out_on_macos():
    cuda = [requirement for requirement in CONFIG["project"]["dependencies"] if "cuda" in requirement]
    assert cuda
    assert all(requirement.endswith("; sys_platform != 'darwin'") for requirement in cuda)


@pytest.mark.parametrize(
    "pins",
    [
        {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.6.85"},
        {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.8.93"},
        {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88"},
    ],
    ids=["cu126", "cu128", "cu130"],
)
def test_what_a_torch_pins_can_stay(pins):
    default = {each.name: each.specifier for each in map(Requirement, CONFIG["project"]["dependencies"])}
    cu12 = {each.name: each.specifier for each in map(Requirement, CONFIG["project"]["optional-dependencies"]["cu12"])}
    assert "cuda-python" not in default | cu12  # it pins cuda-bindings itself
    assert "nvidia-cuda-nvrtc-cu12" not in default  # a CUDA 13 torch would preload it in place of its own
    for wanted in (default, cu12) if "nvidia-cuda-nvrtc-cu12" in pins else (default,):
        assert all(pins[name] in wanted[name] for name in pins.keys() & wanted.keys())


def test_the_command_has_its_function():
    module, _, function = CONFIG["project"]["scripts"]["mmaemu"].partition(":")
    assert callable(getattr(import_module(module), function))
