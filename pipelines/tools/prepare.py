"""Writes problems.jsonl beside this script: word problems, each with a demonstration that uses the calculator."""

import json
import random
from pathlib import Path

from tools import calculate

# Some name the numbers in the other order than the calculation needs.
PROBLEMS = [
    ("A shop has {a} {things} and gets {b} more. How many has it now?", "+"),
    ("After selling {b} {things}, a shop has {a} left. How many had it before?", "+"),
    ("A shop has {a} {things} and sells {b}. How many are left?", "-"),
    ("A shop sold {b} of its {a} {things}. How many are left?", "-"),
    ("A shop has {b} {things} and needs {a}. How many more must it get?", "-"),
    ("A shop has {a} boxes of {b} {things}. How many {things} is that?", "*"),
]
THINGS = ["pens", "cups", "hats", "eggs", "maps", "keys"]


def problem(draw: random.Random) -> dict[str, object]:
    (text, op), (b, a) = draw.choice(PROBLEMS), sorted(draw.sample(range(100, 1000), 2))
    call, result = {"name": "calculate", "arguments": {"a": a, "op": op, "b": b}}, str(calculate(a, op, b))
    turns = [
        {"role": "user", "content": text.format(a=a, b=b, things=draw.choice(THINGS))},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": result},
    ]
    return {"messages": turns}


if __name__ == "__main__":
    draw = random.Random(0)
    Path(__file__).with_name("problems.jsonl").write_text("".join(json.dumps(problem(draw)) + "\n" for _ in range(600)))
