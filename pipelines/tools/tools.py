"""The task's one tool."""

import operator

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(a: int, op: str, b: int) -> int:
    """Applies +, - or * to two numbers."""
    return OPERATIONS[op](a, b)
