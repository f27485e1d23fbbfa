"""A graph as Python that people can read. Arrays act element by element, as in NumPy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from flowopt.kernels.graph import Builtin, Node, below
from flowopt.symbolic.arrays import Matrix

_PRECEDENCE = {"<": 1, "<=": 1, "==": 1, "!=": 1, "|": 2, "&": 3, "+": 4, "-": 4, "*": 5, "/": 5}
_ATOM, _LONGEST = 9, 80


def listing(name: str, outputs: Sequence[Node]) -> str:
    nodes = below(outputs)
    uses = Counter(arg for node in nodes for arg in node.args)
    texts: dict[Node, tuple[str, int]] = {}
    lines: list[str] = []

    def operand(node: Node, least: int = 0) -> str:
        text, precedence = texts[node]
        return text if precedence >= least else f"({text})"

    for node in nodes:
        precedence = _PRECEDENCE.get(node.op, _ATOM)
        if not node.args:
            text = _leaf(node)
        elif precedence < _ATOM:
            text = f"{operand(node.args[0], precedence)} {node.op} {operand(node.args[1], precedence + 1)}"
        elif node.op in ("negative", "not"):
            text, precedence = "-~"[node.op == "not"] + operand(node.args[0], _ATOM), 6
        elif node.op == "call" and isinstance(builtin := node.value.target, Builtin):
            settings = [str(getattr(setting, "symbol", setting)) for setting in builtin.settings]
            text = f"{builtin.name}({', '.join([*map(operand, node.args), *settings])})"
        elif node.op == "call":
            matrix, is_transposed = node.value.target
            text = matrix.symbol.spelled(operand(node.args[0], _ATOM), transposed=is_transposed)
            text, precedence = (text[1:-1], 5) if type(matrix.symbol) is Matrix else (text, _ATOM)
        elif node.op == "result":
            text, precedence = texts[node.args[0]]
            text += f"[{node.value}]" * (sum(is_written for _, is_written, _ in node.args[0].value.blocks) > 1)
        else:
            function, constants = node.value if node.op == "function" else (None, ())
            arguments = ", ".join([*map(repr, constants), *map(operand, node.args)])
            text = f"{getattr(function, '__name__', node.op)}({arguments})"
        if node.args and (uses[node] > 1 or len(text) > _LONGEST):
            lines.append(f"_{len(lines)} = {text}")
            text, precedence = f"_{len(lines) - 1}", _ATOM
        texts[node] = text, precedence
    names = dict.fromkeys(_leaf(node) for node in nodes if node.op in ("input", "parameter", "array"))
    body = [*lines, f"return {', '.join(map(operand, outputs))}"]
    return f"def {name}({', '.join(names)}):\n" + "".join(f"    {line}\n" for line in body)


def _leaf(node: Node) -> str:
    return repr(node.value) if node.op == "number" else node.graph.labels.get(node) or str(node.value.symbol)
