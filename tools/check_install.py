"""Install the last commit as a stranger would, in new environments outside the checkout, and try it there.

Each Python gets these environments. Needs the `install-check` extra and a package index.

oldest        a wheel built from the sdist, with the oldest dependencies that we declare
newest        a git URL, with the newest
cuda12-pins   the wheel, after the CUDA packages that a CUDA 12 torch pins, which must stay
newest-torch  the wheel, after the newest torch (several gigabytes), whose pins must stay; runs the torch tests too
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = (sys.executable, "-m", "uv")
SHIPPED = {"mmaemu": ".", "generators": "generators", "fatbins": "fatbins"}  # folder -> its place in the package

MAIN_JOB = """
import sys
import ml_dtypes, numpy as np, mmaemu

assert mmaemu.__file__.startswith(sys.prefix), mmaemu.__file__
assert not {"llvmlite", "cuda.bindings", "torch"} & set(sys.modules), "import mmaemu loads too much"
a = np.array([[16, 2**-6]], ml_dtypes.float8_e4m3fn)
assert [mmaemu.matmul(a, a.T, preset=name).item() for name in ("b200", "h100")] == [256 + 2**-12, 256]

for name in mmaemu.generators.NAMES:
    a, b, c = mmaemu.generators.make(name, 24, 160, 40)
    mmaemu.testing.assert_bitwise_equal(*(mmaemu.matmul(a, b, c, backend=each) for each in ("cpu", "reference")))

a, b, _ = mmaemu.generators.make("gauss40", 16, 16384, 256)  # only the recorded table knows how cuBLAS splits this
one = np.ones((), np.float32)
options = {"out_dtype": np.float32, "use_fast_accum": True}
looked_up, whole = (mmaemu.scaled_mm(a, b, one, one, split_k=each, **options) for each in ("auto", 1))
assert looked_up.tobytes() != whole.tobytes()
print(*(f"{module.__name__} {module.__version__}" for module in (np, ml_dtypes, sys.modules["llvmlite"])), sep=", ")
"""
COMMANDS = [["info"], ["presets", "--json"]]
QUICK_TESTS = [
    "tests/arithmetic/test_recordings.py",
    "tests/ops/test_matmul.py",
    "tests/library/test_scaled_mm.py",
    "tests/cli",
    "tests/cuda/test_builds.py",
    "tests/cuda/test_machines.py",
]
CUDA_12_PINS = ("cuda-bindings==12.9.4", "nvidia-cuda-nvrtc-cu12==12.8.93")  # those of torch 2.11+cu128


def run(*command: str | Path, cwd: Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    environment["MMAEMU_CACHE_DIR"] = str(cwd / "cache")
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True, stderr=subprocess.STDOUT).strip()


def oldest_from_wheel(python: Path, clone: Path) -> None:
    (wheel,) = clone.glob("dist/*.whl")
    floors = ("--resolution", "lowest-direct", "--only-binary", ":all:", "-r", "pyproject.toml")
    run(*UV, "pip", "install", "--python", python, *floors, "--extra=test", "--extra=cu12", wheel, cwd=clone)


def newest_from_git(python: Path, clone: Path) -> None:
    url = clone.as_uri().replace("file://", "git+file://localhost")  # Python 3.11's own pip wants a host
    run(python, "-m", "pip", "install", "--no-compile", f"mmaemu[test] @ {url}", cwd=clone.parent)


def wheel_after(requirements: tuple[str, ...], python: Path, clone: Path) -> None:
    """In a command of its own, as a user adds mmaemu later: pip is then free to replace what is there."""
    (wheel,) = clone.glob("dist/*.whl")
    pip = (python, "-m", "pip")
    run(*pip, "install", "--no-compile", *requirements, cwd=clone.parent)
    before = set(run(*pip, "freeze", cwd=clone.parent).splitlines())
    run(*pip, "install", "--no-compile", f"{wheel}[test]", cwd=clone.parent)
    if replaced := before - set(run(*pip, "freeze", cwd=clone.parent).splitlines()):
        raise RuntimeError(f"installing mmaemu replaced {', '.join(sorted(replaced))}")
    run(*pip, "check", cwd=clone.parent)


def require_every_file(clone: Path, package: Path) -> None:
    """Kernel sources, fatbins and tables included, which a machine without a GPU would not otherwise miss."""
    for folder, place in SHIPPED.items():
        for name in run("git", "ls-files", cwd=clone / folder).splitlines():
            source, installed = clone / folder / name, package / place / name
            if not source.is_symlink() and not (installed.is_file() and installed.read_bytes() == source.read_bytes()):
                raise FileNotFoundError(f"{folder}/{name} was not installed as committed")


def try_environment(interpreter: str, install: Callable[[Path, Path], None], clone: Path, tests: list[str]) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(interpreter, "-m", "venv", "venv", cwd=folder)
        python = folder / "venv" / "bin" / "python"
        install(python, clone)
        require_every_file(clone, next(folder.glob("venv/lib/*/site-packages/mmaemu")))
        versions = run(python, "-c", MAIN_JOB, cwd=folder).splitlines()[-1]
        for arguments in COMMANDS:
            run(python.with_name("mmaemu"), *arguments, cwd=folder)
        run(python, "-m", "mmaemu", "--help", cwd=folder)
        # Without the source beside them, the tests can only import what was installed.
        shutil.copytree(clone, folder / "project", ignore=shutil.ignore_patterns("mmaemu", "*.egg-info", ".git"))
        summary = run(python, "-m", "pytest", "-q", "--maxfail=5", *tests, cwd=folder / "project").splitlines()[-1]
        return f"{run(python, '--version', cwd=folder)}, {versions}: {summary}"


def main() -> int:
    installs: dict[str, Callable[[Path, Path], None]] = {
        "oldest": oldest_from_wheel,
        "newest": newest_from_git,
        "cuda12-pins": partial(wheel_after, CUDA_12_PINS),
        "newest-torch": partial(wheel_after, ("torch",)),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], help="interpreters (default: this one)")
    parser.add_argument("--only", choices=installs, nargs="+", default=list(installs))
    parser.add_argument("--tests", nargs="+", help="pytest's arguments (default: a quick part)")
    options = parser.parse_args()
    interpreters = [
        os.path.abspath(shutil.which(name) or parser.error(f"no such Python: {name}")) for name in options.pythons
    ]
    failures = 0
    with tempfile.TemporaryDirectory() as name:
        clone = Path(name, "clone")
        run("git", "clone", ROOT, clone, cwd=ROOT)
        try:
            run(*UV, "build", cwd=clone)  # the sdist, then the wheel from it
        except subprocess.CalledProcessError as error:
            sys.exit(error.stdout)
        for interpreter in interpreters:
            for label in options.only:
                tests = options.tests or QUICK_TESTS + ["tests/torch"] * (label == "newest-torch")
                try:
                    outcome = try_environment(interpreter, installs[label], clone, tests)
                except (subprocess.CalledProcessError, FileNotFoundError, RuntimeError) as error:
                    failures += 1
                    outcome = f"FAILED on {interpreter}\n{getattr(error, 'stdout', error)}"
                print(f"{label}: {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
