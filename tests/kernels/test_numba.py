"""What flowopt uses of Numba beyond its documented interface. A new release must pass before its bound is raised."""

import ctypes
import math
import tomllib
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.core.registry import cpu_target
from packaging.requirements import Requirement

from flowopt.kernels import native
from flowopt.kernels.jit import OPTIONS, inlined


def test_the_installed_numba_is_within_an_upper_bound():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (versions,) = (one.specifier for one in map(Requirement, project["dependencies"]) if one.name == "numba")
    assert numba.__version__ in versions
    assert "99" not in versions


def machine_code(function, name):
    compiled = numba.cfunc("float64(float64)", **OPTIONS)(function)
    assert compiled.address == 0
    code = native.loop_code(compiled.inspect_llvm(), compiled.native_name, name)
    return code, ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(native.link(code, name))


def test_numba_stops_at_instructions_that_become_an_object_file():
    assert machine_code(lambda x: 3 * max(x, 1.0) + math.exp(0 * x), "affine")[1](2) == 7


def test_the_code_generator_names_the_processor():
    from llvmlite import binding

    triple, processor, _features = cpu_target.target_context.codegen().magic_tuple()
    assert (triple, processor) == (binding.get_process_triple(), numba.config.CPU_NAME or binding.get_host_cpu_name())


def test_the_compiler_s_lock_can_be_taken_twice():
    with global_compiler_lock, global_compiler_lock:
        assert global_compiler_lock.is_locked()


def test_without_its_runtime_nothing_can_allocate():
    with pytest.raises(NumbaError, match="NRT"):
        numba.cfunc("float64(int64)", **OPTIONS)(lambda n: np.zeros(n)[0])


def test_inlined_functions_leave_no_call():
    @inlined
    def twice(x):
        return 2 * x

    compiled = numba.cfunc("float64(float64)", **OPTIONS)(lambda x: twice(x) + 1)
    assert "twice" in compiled.inspect_llvm()
    code, function = machine_code(lambda x: twice(x) + 1, "doubling")
    assert function(3) == 7
    assert b"twice" not in code


def test_the_helpers_that_generate_code():
    module, double = ir.Module(), ir.DoubleType()
    kind = ir.FunctionType(double, [ir.ArrayType(double, 3)])
    function = cgutils.get_or_insert_function(module, kind, "f")
    assert cgutils.get_or_insert_function(module, kind, "f") is function
    parts = cgutils.unpack_tuple(ir.IRBuilder(function.append_basic_block()), function.args[0])
    assert [part.type for part in parts] == [double] * 3


def test_settings_are_read_again_from_the_environment(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_SLP_VECTORIZE", "1")
        numba.config.reload_config()
        seen = numba.config.SLP_VECTORIZE
    numba.config.reload_config()
    assert (seen, numba.config.SLP_VECTORIZE) == (1, 0)
