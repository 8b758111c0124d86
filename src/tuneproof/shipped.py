"""Finds the files that ship beside the code: inside the package in a wheel, at the root in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SNAKEFILE = next(filter(Path.exists, [PACKAGE / "workflow" / "Snakefile"]), PACKAGE.parents[1] / "Snakefile")
"""A wheel keeps it out of the package's own folder, because Snakemake imports from the folder that it lies in."""


def shipped(name: str) -> Path:
    return PACKAGE / name if (PACKAGE / name).exists() else PACKAGE.parents[1] / name
