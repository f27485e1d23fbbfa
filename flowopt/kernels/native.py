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


def graph_code(module: ir.Module, size: int) -> bytes:
    """The object file for a graph of so many nodes."""
    is_short = size <= _LARGEST_OPTIMIZED
    for function in () if is_short else module.functions:
        function.attributes.discard("alwaysinline")
    with binding.create_context() as context, binding.parse_assembly(str(module), context) as parsed:
        return _object_code(parsed, int(is_short), is_scalar=False)


def loop_code(instructions: str, entry: str, name: str) -> bytes:
    """The object file for Numba's instructions, in which the function `entry` gets this name, and no other is seen."""
    # Numba keeps a function apart from its C wrapper, which would double each call.
    instructions = instructions.replace("{ noinline }", "{ alwaysinline }")
    with binding.create_context() as context, binding.parse_assembly(instructions, context) as parsed:
        for value in (*parsed.functions, *parsed.global_variables):
            if value.name == entry:
                value.name = name
            elif not (value.is_declaration or value.name.startswith("llvm.")):
                value.linkage = "internal"
        return _object_code(parsed, 2, is_scalar=True)


def _object_code(module: Any, level: int, *, is_scalar: bool) -> bytes:
    """Only code that `is_scalar` needs its loops vectorized."""
    machine = _machine(_target(), min(level + 1, 2))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    if level:
        options = binding.create_pipeline_tuning_options(speed_level=level)
        options.loop_vectorization = options.loop_unrolling = is_scalar
        options.slp_vectorization = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def link(code: bytes, name: str) -> int:
    """The address of a function in an object file."""
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(name))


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
