"""Compiles a kernel's LLVM text for this processor, once for each process, and keeps the machine code on disk."""

import ctypes
import ctypes.util
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding

from .. import disk_cache
from ..compat.machine_code import processor, target

MALFORMED = "a CSR chunk has entries outside its shape, or row pointers that descend"
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_lock = threading.Lock()


class PieceFormat(NamedTuple):
    """How a kernel's sparse pieces are held. The default is that of our own, whose bounds are known."""

    pointer_bits: int = 64
    column_bits: int = 32
    checked: bool = False
    is_single: bool = False  # there is just one piece, so a row has no loop over them
    has_ones: bool = False  # every stored value is 1, and is not read

    def functions(self) -> str:
        """The functions by which a kernel reads and checks pieces. Only the format that it meets is compiled."""
        lines = []
        for name, bits in ("pointer", self.pointer_bits), ("column", self.column_bits):
            lines += [
                f"define internal ptr @{name}_address(ptr %array, i64 %at) alwaysinline {{",
                f"%address = getelementptr i{bits}, ptr %array, i64 %at",
                "ret ptr %address }",
                f"define internal i64 @{name}(ptr %address) alwaysinline {{",
                f"%stored = load i{bits}, ptr %address, align 1",
                f"%index = {'bitcast' if bits == 64 else 'sext'} i{bits} %stored to i64",
                "ret i64 %index }",
            ]
        lines.append(f"define internal i64 @pieces(i64 %n) alwaysinline {{ ret i64 {1 if self.is_single else '%n'} }}")
        for name, flag in ("is_checked", self.checked), ("has_ones", self.has_ones):
            lines.append(f"define internal i1 @{name}() alwaysinline {{ ret i1 {flag:d} }}")
        return "\n".join(lines)


OWN_FORMAT = PieceFormat()


def call(source: str, pieces: PieceFormat, table: int) -> None:
    """Runs the source's function `kernel` on the address of a table of 64-bit words, without the GIL."""
    if compiled(source, pieces)(table):
        raise ValueError(MALFORMED)


@cache
def compiled(source: str, pieces: PieceFormat) -> Callable[[int], int]:
    source += pieces.functions()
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
