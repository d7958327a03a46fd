"""Compiles a kernel's LLVM text for this processor, once for each process, and keeps the machine code on disk."""

import ctypes
import ctypes.util
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding

from .. import disk_cache
from ..compat.machine_code import processor, target

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_lock = threading.Lock()


@cache
def compiled(source: str) -> Callable[[int], None]:
    """The source's function `kernel`. It takes the address of a table of 64-bit words, and releases the GIL."""
    name = "spores_" + hashlib.sha256((target() + source).encode()).hexdigest()[:32]
    with _lock:
        machine, engine = _toolchain()
        if not engine.get_function_address(name):
            if (code := disk_cache.load("kernels", name)) is None:
                code = _compile(source.replace("@kernel(", f"@{name}("), machine)
                disk_cache.save("kernels", name, code)
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
        return _KERNEL(engine.get_function_address(name))


@cache
def _toolchain() -> tuple[Any, Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    if not binding.address_of_symbol("erfc"):
        binding.load_library_permanently("ucrtbase" if os.name == "nt" else ctypes.util.find_library("m"))
    triple = binding.Target.from_triple(binding.get_process_triple())
    machine, for_engine = (triple.create_target_machine(*processor(), opt=2, jit=True) for _ in range(2))
    return machine, binding.create_mcjit_compiler(binding.parse_assembly(""), for_engine)


def _compile(source: str, machine: Any) -> bytes:
    module = binding.parse_assembly(source, binding.create_context())
    module.triple, module.data_layout = binding.get_process_triple(), str(machine.target_data)
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
