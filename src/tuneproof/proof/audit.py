"""Judges a run that recorded no evidence, for `verify`: a plain PEFT adapter, or a trl output folder."""

import json
import math
from pathlib import Path
from typing import Any

from tuneproof.errors import InputError
from tuneproof.proof.claims import weights_moved
from tuneproof.proof.thresholds import REWARD_TOLERANCE, Thresholds
from tuneproof.proof.verdict import CLAIMS, Claim, Verdict, cannot_tell, judged, reason
from tuneproof.proof.weights import CONFIG, TENSORS, Unreadable, measure_change, read_adapter, same_layout
from tuneproof.storage import newest_first

STATE = "trainer_state.json"


def find_adapter(folder: Path) -> Path | None:
    return next((place for place in _places(folder) if (place / CONFIG).exists() or (place / TENSORS).exists()), None)


def _places(folder: Path) -> list[Path]:
    """Return the folder itself, and then its checkpoints from the last one back."""
    return [folder, folder / "adapter", *newest_first(folder)]


def audit(folder: Path, adapter: Path, parent: Path | None) -> Verdict:
    state = _first_json([place / STATE for place in _places(folder)])
    # An earlier checkpoint's log says nothing of the steps after it.
    is_whole = (adapter / STATE).exists() or state.get("global_step") == state.get("max_steps")
    found = {
        claim.name: claim
        for claim in (_signal(state) if is_whole else None, _plan(state), _weights(adapter, parent))
        if claim
    }
    return Verdict(claims=[found.get(name) or cannot_tell(name, "the files hold no evidence") for name in CLAIMS])


def _first_json(paths: list[Path]) -> dict[str, Any]:
    for path in paths:
        try:
            if isinstance(value := json.loads(path.read_bytes()), dict):
                return value
        except (OSError, ValueError):
            continue
    return {}


def _logged(state: dict[str, Any], key: str) -> dict[int, float]:
    entries = [entry for entry in state.get("log_history") or [] if isinstance(entry, dict)]
    return {entry.get("step", 0): entry[key] for entry in entries if isinstance(entry.get(key), int | float)}


def _signal(state: dict[str, Any]) -> Claim | None:
    """trl's logs are averages. They can show that there was no signal, but never that it reached the loss."""
    spread, flat = _logged(state, "reward_std"), _logged(state, "frac_reward_zero_std")
    if state.get("global_step") not in spread:
        return None
    if all(value <= REWARD_TOLERANCE or flat.get(step) == 1 for step, value in spread.items()):
        message = f"trl's log shows that every group of all {state['global_step']} steps had equal rewards"
        return judged("signal", message, [reason("no_reward_variance", message)])
    return cannot_tell("signal", "trl's log shows rewards that vary, but not the groups")


def _plan(state: dict[str, Any]) -> Claim | None:
    logged, norms = _logged(state, "loss").items(), _logged(state, "grad_norm")
    # In fp16 the loss scaler overflows now and then by design, so only a gradient that is never finite counts.
    never_finite = [] if any(map(math.isfinite, norms.values())) else list(norms)
    if broken := [step for step, value in logged if not math.isfinite(value)] or never_finite:
        message = f"trl's log shows a loss or gradient that is not finite at step {min(broken)}"
        return judged("plan", message, [reason("loss_not_finite", message)])
    if "global_step" not in state:
        return None
    steps = f"step {state['global_step']} of {state.get('max_steps')}"
    return cannot_tell("plan", f"trl's log reaches {steps}, but can hide skipped updates and non-finite losses")


def _weights(adapter: Path, parent: Path | None) -> Claim:
    config = _first_json([adapter / CONFIG])
    if config.get("peft_type", "LORA") != "LORA":
        return cannot_tell("weights", f"it is a {config['peft_type']} adapter, and only LoRA is understood")
    if not (adapter / TENSORS).exists() and (adapter / "adapter_model.bin").exists():
        return cannot_tell("weights", "the adapter is a pickle, which is never opened: save it as safetensors")
    # With a KL term, trl saves the adapter that the run started from as `ref`.
    start = _parent_adapter(parent, adapter) if parent else find_adapter(adapter / "ref")
    claim = weights_moved(measure_change(start, adapter), Thresholds())
    if start or claim.reasons:
        return claim
    if config.get("init_lora_weights", True) not in (True, "gaussian"):
        return cannot_tell("weights", "its B did not start at zero: name the starting adapter with --parent")
    return claim.model_copy(update={"measured": f"{claim.measured}, from zero (after a warm start, give --parent)"})


def _parent_adapter(parent: Path, adapter: Path) -> Path:
    remedy = "Name the PEFT adapter that the run started from."
    if (start := find_adapter(parent)) is None:
        raise InputError(f"--parent {parent}: there is no adapter here. {remedy}")
    try:
        modules = read_adapter(start)
    except Unreadable as error:
        raise InputError(f"--parent {parent}: {error}. {remedy}") from None
    try:
        if not same_layout(modules, read_adapter(adapter)):
            raise InputError(f"--parent {parent}: its modules or ranks differ from the adapter's. {remedy}")
    except Unreadable:
        pass  # That is the audited adapter's fault, and the claim reports it.
    return start
