"""Compares two runs of one recipe, as two backends made them."""

import numpy as np
from safetensors.numpy import load_file

SHOWS_ITS_GRADIENT = {"max_grad_norm": 1e-12, "learning_rate": 1000.0}
"""A gradient far below Adam's epsilon passes through it linearly, so the adapter's change is the gradients' sum."""


def change(project, run):
    start = load_file(project.stage("train", run).folder / "start" / "adapter_model.safetensors")
    return np.concatenate([(tensor - start[name]).ravel() for name, tensor in sorted(project.adapter(run).items())])


def relative_gap(project, run, reference):
    expected = change(project, reference)
    return np.linalg.norm(change(project, run) - expected) / np.linalg.norm(expected)


def each_step(project, run, field):
    return [getattr(step, field) for step in project.steps(run)]
