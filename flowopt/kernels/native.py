"""From LLVM instructions to machine code in this process, for the processor that Numba compiles for."""

from __future__ import annotations

from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba.core.registry import cpu_target

# Longer graphs are not optimized, which would take many seconds.
_LARGEST_OPTIMIZED = 3000


@cache
def register_width() -> int:
    """How many floats a vector register holds."""
    features = _target()[2].split(",")
    return 8 if "+avx512f" in features else 4 if "+avx" in features else 2


def object_code(module: ir.Module, size: int, target: tuple[str, str, str] | None = None) -> bytes:
    """For a graph of so many nodes. `target` is a triple, a processor and its features."""
    is_short = size <= _LARGEST_OPTIMIZED
    machine = _machine(target or _target(), 2 if is_short else 1)
    for function in () if is_short else module.functions:
        function.attributes.discard("alwaysinline")
    with binding.create_context() as context, binding.parse_assembly(str(module), context) as parsed:
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        if is_short:
            # The vectors are explicit already.
            options = binding.create_pipeline_tuning_options(speed_level=1)
            options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
            passes = binding.create_pass_builder(machine, options)
            passes.getModulePassManager().run(parsed, passes)
        return bytes(machine.emit_object(parsed))


def link(code: bytes, name: str) -> tuple[int, Any]:
    """The address of a function, and what must be kept alive for it."""
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name), code


@cache
def _target() -> tuple[str, str, str]:
    # Numba's target also makes the C library's functions known to the linker.
    return tuple(cpu_target.target_context.codegen().magic_tuple())


def _new_machine(target: tuple[str, str, str], level: int) -> Any:
    triple, processor, features = target
    relocation = "static" if triple.startswith("x86") else "pic" if triple.startswith("p") else "default"
    options = {"opt": level, "reloc": relocation, "codemodel": "jitdefault", "jit": True}
    return binding.Target.from_triple(triple).create_target_machine(processor, features, **options)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(_target(), 0))
