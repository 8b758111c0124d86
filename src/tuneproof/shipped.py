"""Finds the files that ship beside the code: inside the package in a wheel, at the root in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def shipped(name: str) -> Path:
    return PACKAGE / name if (PACKAGE / name).exists() else PACKAGE.parents[1] / name
