import pytest
from llvmlite import binding

import flowopt as fo
from flowopt.dynamics.stepping.step import step_program
from flowopt.kernels import emission, native
from flowopt.model.structure import Structure

ARM = ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")


@pytest.mark.parametrize("form", [emission.Form(64, 64, True, False, False), emission.Form(1, 64, True, True, False)])
@pytest.mark.parametrize("psi", [fo.potentials.p_norm(1.5), fo.potentials.entropy()])
def test_steps_compile_for_arm(psi, form, monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    scheme, problem = fo.schemes.adam(), fo.Problem(psi, "sum(tanh(w)^2)")
    program = step_program(Structure.of(problem, 3), scheme._recipe(problem))
    monkeypatch.setattr(native, "_target", lambda: ARM)
    monkeypatch.setattr(emission, "register_width", native.register_width.__wrapped__)
    assert emission.register_width() == 2
    module = emission.emit("step", program.schedule, [*program._settings, "team", "partials"], form)
    # An ELF file names its processor at this place.
    assert native.graph_code(module, 0)[18] == 183
