"""pyproject.toml lists by hand what goes into a wheel; these tests keep the lists complete."""

import ast
import re
import sys
import tomllib
from importlib import import_module

from tests.support import ROOT

CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETUPTOOLS = CONFIG["tool"]["setuptools"]
TOP_FOLDERS = {"mmaemu": "mmaemu", **SETUPTOOLS["package-dir"]}


def source_files():
    """Every file under the package's folders, with the dotted name of the folder that holds it."""
    for package, folder in TOP_FOLDERS.items():
        for path in (ROOT / folder).rglob("*"):
            parts = path.relative_to(ROOT / folder).parts
            if path.is_file() and not path.is_symlink() and "__pycache__" not in parts:
                yield ".".join([package, *parts[:-1]]), path


def folder_of(package):
    return ROOT / TOP_FOLDERS.get(package, package.replace(".", "/"))


def test_every_package_is_listed():
    assert {package for package, path in source_files() if path.suffix == ".py"} == set(SETUPTOOLS["packages"])


def test_every_data_file_is_listed():
    data = SETUPTOOLS["package-data"]
    listed = {path for package in data for pattern in data[package] for path in folder_of(package).glob(pattern)}
    assert {path for _, path in source_files() if path.suffix != ".py"} - listed == set()


def test_every_import_is_declared_or_the_users_own():
    imported = set()
    for _, path in source_files():
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    declared = {re.match(r"\w+", requirement)[0] for requirement in CONFIG["project"]["dependencies"]}
    users_own = {"cupy", "dask", "hypothesis", "jax", "pytest", "torch", "triton"}
    assert imported - sys.stdlib_module_names - declared - users_own == {"mmaemu"}


def test_cuda_is_left_out_on_macos():
    cuda = [requirement for requirement in CONFIG["project"]["dependencies"] if "cuda" in requirement]
    assert cuda
    assert all(requirement.endswith("; sys_platform != 'darwin'") for requirement in cuda)


def test_the_command_has_its_function():
    module, _, function = CONFIG["project"]["scripts"]["mmaemu"].partition(":")
    assert callable(getattr(import_module(module), function))
