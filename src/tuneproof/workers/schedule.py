"""Which examples each update trains on. It is fixed before training, so a resume cannot repeat or skip any."""

import random
from collections.abc import Callable
from functools import cache


def schedule(examples: int, length: int, seed: int, fits: Callable[[int], bool]) -> tuple[list[int], int]:
    """`length` indices, epoch after epoch, each epoch shuffled anew; and how many examples were passed over.

    Empty if no example fits.
    """
    generator, fits = random.Random(seed), cache(fits)
    order: list[int] = []
    passed_over: set[int] = set()
    while len(order) < length and len(passed_over) < examples:
        for index in generator.sample(range(examples), examples):
            if len(order) == length:
                break
            if fits(index):
                order.append(index)
            else:
                passed_over.add(index)
    return order, len(passed_over)
