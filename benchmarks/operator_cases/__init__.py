"""One node at a realistic size for each operator, and more where types or options matter.

An operator's first case is its usual form, by which docs/operators.md marks it.
"""

from benchmarks.operator_cases import arithmetic, classic, contrib, layers, movement
from benchmarks.operator_cases.case import Case

CASES: list[Case] = [
    case for module in (arithmetic, movement, layers, contrib, classic) for case in module.CASES
]
