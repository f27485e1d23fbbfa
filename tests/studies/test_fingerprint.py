import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from flowopt.studies.sweeps.fingerprint import Fingerprints

PRELUDE = """
import abc, collections, dataclasses, enum, functools, logging, os, re, threading, types, typing
import mpmath, numba, numpy as np, pandas as pd, scipy.sparse, sympy as sp
"""

# Each program defines f, whose result depends on the number in the place of the question mark.
PROGRAMS = {
    "constant": "f = lambda x: x + ?",
    "global": "c = ?\nf = lambda x: [c for _ in range(x)]",
    "closure": "f = (lambda c: lambda x: c)(?)",
    "default": "f = lambda x, c=?: c",
    "keyword default": "f = lambda x, *, c=?: c",
    "partial": "g = lambda x, c: c\nf = functools.update_wrapper(functools.partial(g, c=?), g)",
    "recursive helpers": "c = ?\ng = lambda x: h(x - 1) if x else c\nh = lambda x: g(x)\nf = lambda x: h(x)",
    "looked up by name": "g = lambda: ?\nf = lambda x: globals()['g']()",
    "function attribute": "f = lambda x: f.c\nf.c = ?",
    "array": "a = np.zeros((3000, 2))[:, 0]\na[1500] = ?\nf = lambda x: a.sum()",
    "shape": "a = np.zeros(6).reshape(?, -1)\nf = lambda x: len(a)",
    "mask": "a = np.ma.masked_equal([2, 3], ?)\nf = lambda x: a.sum()",
    "sparse": "a = scipy.sparse.csr_array([[0, ?]])\nf = lambda x: (a.has_canonical_format, a.max())",
    "frame": "a = pd.DataFrame({'u': [?], 'v': ['text']})\nf = lambda x: a.u.sum()",
    "sets": "s = {frozenset('abc'), frozenset('de'), ('f', ?)}\nf = lambda x: x in {'p', 'q', 'r'} or s",
    "dict order": "d = dict.fromkeys([?, 2, 3])\nf = lambda x: list(d)",
    "cycle": "a = [?]\na.append(a)\nf = lambda x: a[0]",
    "sympy": "u, v = sp.symbols('u v', positive=True)\n"
    "e = sp.Matrix([u**? * sp.log(v) + sp.Function('g')(u)])\n"
    "f = lambda x: e.diff(u)[0].is_real or e",
    "lambdify": "g = sp.lambdify(sp.Symbol('u'), sp.sin(? * sp.Symbol('u')))\nf = lambda x: g(x)",
    "mpmath": "c = mpmath.mpf(?)\nf = lambda x: mpmath.exp(c)",
    "numba": "c = ?\ng = numba.njit(lambda x: x + c)\nf = lambda x: g(x)",
    "vectorize": "g = np.vectorize(lambda x: x + ?)\nf = lambda x: g(x)",
    "cache": "g = functools.cache(lambda x: ?)\nf = lambda x: g(x)",
    "library decorator": "@np.errstate(all='ignore')\ndef f(x): return ?",
    "seeded": "g = np.random.default_rng(?)\nf = lambda x: g.bit_generator.state",
    "library state": "from random import random\nfrom numpy.random import rand\nfrom os import environ\n"
    "f = lambda x: (random(), rand(), environ.get('A'), ?)",
    "tools": "t = threading.Lock(), logging.getLogger('a'), re.compile('?'), np.exp\nf = lambda x: t",
    "keyword": "g = lambda a2=0, a3=1: a2 - a3\nf = lambda x: g(a?=5)",
    "inherited": "class A(abc.ABC): c = ?\nclass B(A): pass\nf = lambda x: B.c",
    "local class": "c = ?\ndef f(x):\n class A: d = c\n return A.d",
    "property": "class A:\n p = property(lambda self: ?)\n def m(self, x): return self.p\nf = A().m",
    "static": "class A:\n s = staticmethod(lambda: ?)\nf = lambda x: A.s()",
    "callable": "@dataclasses.dataclass(slots=True)\nclass A:\n c: int\n"
    " d: list = dataclasses.field(default_factory=list)\n def __call__(self, x): return self.c\nf = A(?)",
    "named tuple": "class A(typing.NamedTuple): c: int = ?\nf = lambda x: A().c",
    "enum": "class A(enum.Enum): c = [?]\nf = lambda x: A.c.value",
    "namespace": "n = types.SimpleNamespace(d=collections.defaultdict(lambda: ?))\nf = lambda x: n.d.copy()[x]",
}


def define(program, number, place=0):
    namespace = {"__name__": "__main__"}
    exec(compile(PRELUDE + "\n" * place + program.replace("?", str(number)), f"<{place}>", "exec"), namespace)
    return namespace["f"]


def digests(place):
    return {name: Fingerprints()(define(program, 2, place)) for name, program in PROGRAMS.items()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_change_is_seen_and_use_is_not(name):
    function = define(PROGRAMS[name], 2)
    before = Fingerprints()(function)
    assert Fingerprints()(define(PROGRAMS[name], 3)) != before
    function(1)
    assert Fingerprints()(function) == before


def test_another_process_agrees():
    script = "import json, test_fingerprint; print(json.dumps(test_fingerprint.digests(7)))"
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=os.environ | {"PYTHONHASHSEED": "5"}
    )
    assert json.loads(output) == digests(0)


@pytest.mark.parametrize(
    ("program", "narrow"),
    [
        ("import own_helpers\nf = lambda x: own_helpers.g()", True),
        ("def f(x):\n from own_helpers import g\n return g()", True),
        ("def f(x):\n import own_helpers\n return own_helpers.g()", False),
        ("import own_helpers\nf = lambda x: getattr(own_helpers, x)()", False),
    ],
)
def test_the_users_modules_are_followed(monkeypatch, tmp_path, program, narrow):
    module = types.ModuleType("own_helpers")
    module.__file__ = str(tmp_path / "own_helpers.py")
    exec("c = unused = 1\ng = lambda: c", vars(module))
    monkeypatch.setitem(sys.modules, "own_helpers", module)
    function = define(program, 0)
    before = Fingerprints()(function)
    module.c = 2
    assert Fingerprints()(function) != before
    module.c, module.unused = 1, 2
    assert (Fingerprints()(function) == before) == narrow


def test_sharing_does_not_matter():
    row = [1.5]
    assert Fingerprints()([row, row]) == Fingerprints()([[1.5], [1.5]])
