"""What the tests of `export` and `chat` share."""

import json
from contextlib import chdir
from pathlib import Path

SYSTEM = 'paint a "{{ hat }}" {% endif %} \\n ``` """ é\ncup'
"""This would break a Jinja template, a card or a Modelfile that did not keep it as text."""


def run_snippet(folder, base=None):
    """Runs the Python on an export's card, with a local base where the card expects it. Returns what it defined."""
    names = {}
    if base:
        (folder / Path(base).name).symlink_to(base)
    with chdir(folder):
        exec((folder / "README.md").read_text().split("```python\n")[1].split("\n```")[0], names)
    return names


def scored_replies(project, run, seed=0):
    lines = (project.stage("eval", run, seed).folder / "completions.jsonl").read_bytes().splitlines()
    return {line["prompt"]: line["completion"] for line in map(json.loads, lines)}
