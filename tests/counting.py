"""Counts what would leave a card idle: starts of vLLM, loads of a model, and waits of the host for the card."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

from tuneproof.workers.models import loading
from tuneproof.workers.sampling.vllm_sampler import VllmSampler
from tuneproof.workers.training.event_log import EventLog
from tuneproof.workers.trl.recorder import EvidenceRecorder

READS = {"item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "masked_select"}


def count_starts(monkeypatch):
    """Returns a counter of "vLLM" and of "transformers", which goes up when either loads a model in this process."""
    starts, start, load = Counter(), VllmSampler.__init__, loading.load_whole
    monkeypatch.setattr(VllmSampler, "__init__", lambda *given: starts.update(["vLLM"]) or start(*given))
    monkeypatch.setattr(
        loading, "load_whole", lambda *given, **keys: starts.update(["transformers"]) or load(*given, **keys)
    )
    return starts


class HostWaits(TorchFunctionMode):
    """Counts the calls that need a tensor's values on the host. On a card, each would wait for all work so far."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), keys=None):
        name = getattr(function, "__name__", "")
        has_mask = name == "__getitem__" and any(
            torch.is_tensor(index) and index.dtype == torch.bool
            for index in (arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]])
        )
        self.count += name in READS or has_mask
        return function(*arguments, **keys or {})


def count_waits(monkeypatch):
    """Returns a list that gets the waits of each of trl's steps, but for those inside vLLM, which the plugin sets."""
    by_step, waits = [], HostWaits()
    begin, add, complete = EvidenceRecorder.on_step_begin, EventLog.add, VllmSampler.complete

    def begin_counting(*given, **keys):
        begin(*given, **keys)
        waits.count = 0
        waits.__enter__()

    def stop_counting(*given):
        waits.__exit__(None, None, None)
        by_step.append(waits.count)
        add(*given)

    def complete_uncounted(*given):
        before = waits.count
        complete(*given)
        waits.count = before

    monkeypatch.setattr(EvidenceRecorder, "on_step_begin", begin_counting)
    monkeypatch.setattr(EventLog, "add", stop_counting)
    monkeypatch.setattr(VllmSampler, "complete", complete_uncounted)
    return by_step
