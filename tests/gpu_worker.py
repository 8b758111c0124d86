"""What end_to_end/test_gpu.py runs in a process that has one card. Only that process starts CUDA.

It serves every path, because importing the trainers again for each would take longer than the paths do.
"""

import gc
import os
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from harness import Heard
from tuneproof.proof.evidence import ADAPTER, EVIDENCE, Evidence, Reload
from tuneproof.workers.runner import run_stage


class Cut(BaseException):
    pass


class Agreement(NamedTuple):
    """These are mean gaps in a token's log-prob, from the plain forward pass in fp32 with the trained adapter."""

    trainer: float
    evaluator: float
    without_adapter: float


def take_card(card):
    os.environ["CUDA_VISIBLE_DEVICES"] = card


def run(stage, progress=None):
    """Runs a stage with a peak of its own, leaves the card free for others, and returns what the stage said."""
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    try:
        run_stage(stage, progress := progress or Heard())
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    return progress.lines


def run_until(stage, last_step):
    class Cutting(Heard):
        def advance(self, unit, done, total, **values):
            if done == last_step:
                raise Cut

    with suppress(Cut):
        run(stage, Cutting())


def run_short_of_memory(stage, budget, most_tokens):
    """Runs a Llama for which the device's allocator refuses a pass of over `most_tokens`. Returns the last budget."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    from tuneproof.workers.models.budget import TOKEN_BUDGET

    forward, device = LlamaMLP.forward, stage.recipe.runtime.device

    def forward_if_small(layer, hidden):
        if hidden.shape[:-1].numel() > most_tokens:
            hidden.new_empty(2**50)
        return forward(layer, hidden)

    with patch.object(LlamaMLP, "forward", forward_if_small), patch.dict(TOKEN_BUDGET, {device: budget}):
        run(stage)
        return TOKEN_BUDGET[device]


def has_finite_attention_gradients(device):
    """cuDNN's kernel gives NaN here on an H100: a mask, a length of 64 modulo 128, and scores far below zero."""
    import torch

    query, key = torch.zeros(2, 1, 2, 192, 64, dtype=torch.bfloat16, device=device)
    query[..., 0], key[..., 0] = 32, -32
    mask = torch.ones(192, 192, dtype=torch.bool, device=device).tril()
    output = torch.nn.functional.scaled_dot_product_attention(query.requires_grad_(), key, torch.randn_like(key), mask)
    return bool(torch.autograd.grad(output.sum(), query)[0].isfinite().all())


def agreement(stage):
    """Compares the probes that a proved training's own engine and its evaluator took with a third, taken here."""
    from tuneproof.workers.models.loading import load_adapter, load_base
    from tuneproof.workers.models.log_probs import probe_rows, take_probe
    from tuneproof.workers.models.rendering import Renderer

    probe, folder = Evidence.read(stage.folder / EVIDENCE).probe, stage.files["model"]
    (reload,) = map(Reload.read, stage.folder.glob("reload-*.json"))
    rows = probe_rows(probe.sequences, probe.scored)
    base = load_base(folder, stage.recipe.runtime.model_copy(update={"precision": "fp32"}), Renderer.load(folder))
    bare = take_probe(base, rows, on_tree=False)
    reference = take_probe(load_adapter(base, stage.folder / ADAPTER), rows, on_tree=False)
    gaps = np.abs(np.subtract([probe.trained, reload.trained, bare], reference))
    return Agreement(*gaps.mean(axis=1).tolist())
