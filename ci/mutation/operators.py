# mypy: disable-error-code="import-not-found"
"""Makes the mutants: a reduced set of cosmic-ray's operators, and the deletion of a statement."""

import ast
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.operators.provider import OperatorProvider

from mutation.mutant import Mutant
from mutation.sites import Position, Sites

# cosmic-ray would try all eleven other binary operators, and most of those only raise TypeError.
_BINARY = ("Add_Sub", "Sub_Add", "Mul_FloorDiv", "FloorDiv_Mul", "Mod_FloorDiv")
_BITWISE = ("BitOr_BitAnd", "BitAnd_BitOr")
_COMPARISONS = (
    *("Lt_LtE", "LtE_Lt", "Gt_GtE", "GtE_Gt"),
    *("Eq_NotEq", "NotEq_Eq", "Is_IsNot", "IsNot_Is"),
)
_OPERATORS = (
    *(f"ReplaceBinaryOperator_{swap}" for swap in _BINARY + _BITWISE),
    *(f"ReplaceComparisonOperator_{swap}" for swap in _COMPARISONS),
    *(f"ReplaceUnaryOperator_Delete_{unary}" for unary in ("USub", "Invert", "Not")),
    *("ReplaceTrueWithFalse", "ReplaceFalseWithTrue", "ReplaceAndWithOr", "ReplaceOrWithAnd"),
    *("ReplaceBreakWithContinue", "ReplaceContinueWithBreak"),
    *("AddNot", "NumberReplacer", "ZeroIterationForLoop"),
)


def mutants_of(file: str, source: str) -> list[Mutant]:
    sites, lines = Sites(source), source.splitlines()
    programs, names = set[str](), Counter[str]()
    mutants = []
    for position, mutated, deletes in sorted([*_replacements(source, sites), *sites.deletions()]):
        # AddNot on `not x` is the deletion of that `not` again.
        if (program := " ".join(mutated.replace("not not ", "").split())) in programs:
            continue
        programs.add(program)
        ast.parse(mutated)  # A syntax error must not pass for a catch.
        line = position[0]
        text = f"delete: {lines[line - 1]}" if deletes else mutated.splitlines()[line - 1]
        change = " ".join(text.partition("  #")[0].split())
        function, statement = sites.locate(position)
        mutant = Mutant(file, function, change, line, statement, mutated)
        names[mutant.name] += 1
        if (repeat := names[mutant.name]) > 1:
            mutant = mutant._replace(change=f"{change} #{repeat}")
        mutants.append(mutant)
    return mutants


def _replacements(source: str, sites: Sites) -> Iterator[tuple[Position, str, bool]]:
    provider = OperatorProvider()
    operators = {name: provider[name]() for name in _OPERATORS}
    tree = get_ast(source)
    for node in list(ast_nodes(tree)):
        for name, operator in operators.items():
            for index, (position, _) in enumerate(operator.mutation_positions(node)):
                if not sites.is_left_out(position) and _is_wanted(name, node, index):
                    yield position, _mutate(tree, node, operator, index), False


def _is_wanted(operator: str, node: Any, index: int) -> bool:
    if operator == "NumberReplacer":  # One of its two: 1 becomes 0, and the others go up by one.
        return index == int(node.value == "1")
    return bool(node.parent.type != "parameters")  # It takes a bare * there for a product.


def _mutate(tree: Any, node: Any, operator: Any, index: int) -> str:
    """Operators edit in place, so each gets a copy of its node: a new parse would be slow."""
    siblings = node.parent.children
    place = next(place for place, sibling in enumerate(siblings) if sibling is node)
    copy = deepcopy(node, {id(node.parent): node.parent})
    if node.type in ("if_stmt", "while_stmt") and node.children[1].type == "namedexpr_test":
        copy.children[1] = get_ast(f" ({node.children[1].get_code().strip()})")  # For a `not`.
    siblings[place] = mutated = operator.mutate(copy, index)
    if node.type == "number":  # The replacement drops the space before it, which may be a newline.
        mutated.prefix, mutated.value = node.prefix, mutated.value.strip()
    source = str(tree.get_code())
    siblings[place] = node
    return source
