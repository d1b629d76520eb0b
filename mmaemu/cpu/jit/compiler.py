"""From a written Function to machine code in this process, through the disk cache."""

import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import astuple
from functools import cache
from typing import Any

from mmaemu.cpu.jit.function import Function
from mmaemu.cpu.jit.target import Target, native_target
from mmaemu.runtime.cache import cached
from mmaemu.runtime.floatmode import ieee_defaults

# A fork waits for a compilation in progress, so that no child inherits LLVM half-way through one.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_addresses: dict[str, int] = {}


@cache
def kernel(write: Callable[..., Function], *parameters: Any) -> int:
    """The address of `write(*parameters)`, which is written and compiled once."""
    with ieee_defaults():  # its constants are computed in Python
        return address_of(write(*parameters))


def address_of(function: Function) -> int:
    """Where the compiled function starts. The cache's key is the whole source, so no entry can be stale."""
    with _lock:
        from llvmlite import __version__, binding

        key = f"cpu {__version__} {binding.llvm_version_info} {astuple(function.target)}\n{function.source('kernel')}"
        name = f"mmaemu_{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        if name not in _addresses:
            code = cached(key, lambda: object_code(function, name))
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]


def object_code(function: Function, name: str) -> bytes:
    from llvmlite import binding

    machine = _machine(function.target)
    module = binding.parse_assembly(function.source(name))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The source is already vectorised and unrolled. These few passes take a fraction of the time of -O2.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2)))
    return machine.emit_object(module)


def _machine(target: Target) -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="default" if target.is_arm else "static", jit=True
    )


@cache
def _engine() -> Any:
    from llvmlite import binding

    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(native_target()))
