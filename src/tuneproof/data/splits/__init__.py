"""Divides a task's rows into splits so that no held-out item can be answered from memory. Only planning does this.

index.py finds out which rows of a source belong together, and drawing.py holds some of them out. leaks.py then removes
from each later split what repeats a held-out item, with lookalikes.py, neighbours.py and repeats.py. docs/splits.md
has the rules.
"""
