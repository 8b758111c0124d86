"""Judges a run that recorded no evidence, for `verify`: an adapter made elsewhere, or a trl output folder."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tuneproof.errors import InputError
from tuneproof.proof.claims import weights_moved
from tuneproof.proof.evidence import Weights
from tuneproof.proof.thresholds import REWARD_TOLERANCE, Thresholds
from tuneproof.proof.verdict import CLAIMS, Claim, Verdict, cannot_tell, judged, reason
from tuneproof.proof.weights import CONFIG, TENSORS, Unreadable, b_matrices, measure_change, read_adapter, same_layout
from tuneproof.storage import digest, file_digests, newest_first, read_object

STATE = "trainer_state.json"
PROMPTING_FILES = (
    "token*",
    "*tokens*.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "generation_config.json",
)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".npz", ".gguf")
TOWER = re.compile(
    r"(?<![a-z])(vision|visual|vit|vpm|image|video|audio|speech|talker|multi_?modal|projector|connector|resampler|mlp1)"
    r"(?![a-z])"
)
"""Matches the modules of an encoder or decoder for other media, and of what joins it to the language model."""
EXPERT = re.compile(r"\bexperts\.(expert_)?\d+\.")
OTHER_TRAINERS_REMEDIES = {
    "adapter_unreadable": "Copy or save the adapter again.",
    "modules_unmoved": "Check that the trainer left these modules trainable, and that gradients reach them.",
}
"""The usual remedies name a stage and a key of the pipeline file, which a run made elsewhere does not have."""


def find_adapter(folder: Path) -> Path | None:
    return next((place for place in _places(folder) if (place / CONFIG).exists() or (place / TENSORS).exists()), None)


def _places(folder: Path) -> list[Path]:
    """Return the folder itself, and then its checkpoints from the last one back."""
    return [folder, folder / "adapter", *newest_first(folder)]


def audited_content(folder: Path, adapter: Path) -> str:
    """Return a digest of all that an audit and a load of the adapter read."""
    files = [place / name for place in (adapter, adapter / "ref") for name in (CONFIG, TENSORS)]
    files += [file for place in (adapter, folder) for pattern in PROMPTING_FILES for file in place.glob(pattern)]
    return digest(file_digests(folder, [*files, *(place / STATE for place in _places(folder))]))


def audit(folder: Path, adapter: Path, parent: Path | None) -> Verdict:
    state = next(filter(None, (read_object(place / STATE) for place in _places(folder))), {})
    # An earlier checkpoint's log says nothing of the steps after it.
    is_whole = (adapter / STATE).exists() or state.get("global_step") == state.get("max_steps")
    found = {
        claim.name: claim
        for claim in (_signal(state) if is_whole else None, _plan(state), _reworded(_weights(adapter, parent)))
        if claim
    }
    return Verdict(claims=[found.get(name) or cannot_tell(name, "the files hold no evidence") for name in CLAIMS])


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
    config = read_object(adapter / CONFIG)
    if config.get("peft_type", "LORA") != "LORA":
        return cannot_tell("weights", f"it is a {config['peft_type']} adapter, and only LoRA is understood")
    is_pefts = (adapter / TENSORS).exists() and (not config or "peft_type" in config or "lora_alpha" in config)
    if not is_pefts and _weight_files(adapter):
        return _other_layout(adapter, parent)
    # With a KL term, trl saves the adapter that the run started from as `ref`.
    start = _parent_adapter(parent, adapter) if parent else find_adapter(adapter / "ref")
    modules = (weights := measure_change(start, adapter)).modules
    idle = _idle_modules(weights)
    reached = {name: change for name, change in modules.items() if name not in idle}
    claim = weights_moved(weights.replace(modules=reached), Thresholds())
    if claim.reasons:
        return claim
    if not start and config.get("init_lora_weights", True) not in (True, "gaussian"):
        return cannot_tell("weights", "its B did not start at zero: name the starting adapter with --parent")
    measured = claim.measured if start else f"{claim.measured}, from zero (after a warm start, give --parent)"
    if idle:
        measured += (
            f"; {len(idle)} more did not move, such as {idle[0]}, which is no fault: no text passes through a vision "
            "or audio tower, or through an expert that is never picked"
        )
    return claim.replace(measured=measured)


def _idle_modules(weights: Weights) -> list[str]:
    """Return the unmoved modules that a healthy run need not reach. Trainers that match names adapt those too."""
    moved = {name for name, change in weights.modules.items() if change.beyond_decay > 0 and change.product > 0}
    has_tower, has_moved_expert = any(map(TOWER.search, weights.modules)), any(map(EXPERT.search, moved))

    def can_idle(name: str) -> bool:
        reads_the_tower = has_tower and "cross_attn" in name
        return bool(TOWER.search(name) or reads_the_tower or (has_moved_expert and EXPERT.search(name)))

    finite = [name for name, change in weights.modules.items() if math.isfinite(change.b + change.product)]
    return [name for name in finite if name not in moved and can_idle(name)] if moved else []


def _weight_files(folder: Path) -> list[Path]:
    """Return the files that hold an adapter's weights, going by their names. Numbered checkpoints are left out."""
    files = [file for file in sorted(folder.iterdir()) if file.suffix in WEIGHT_SUFFIXES]
    return [file for file in files if re.match(r"(?!\d).*(adapter|lora)", file.name, re.IGNORECASE)]


def _other_layout(adapter: Path, parent: Path | None) -> Claim:
    """Judge an adapter that PEFT did not save. Its B matrices can show that it is dead, but not that it is whole."""

    def matrices(folder: Path) -> dict[str, np.ndarray]:
        return b_matrices(file for file in _weight_files(folder) if file.suffix == ".safetensors")

    files = _weight_files(adapter)
    if not any(file.suffix in (".safetensors", ".npz", ".gguf") for file in files):
        return cannot_tell("weights", "the adapter is a pickle, which is never opened: save it as safetensors")
    try:
        start = matrices(find_adapter(parent) or parent) if parent else {}
    except (Unreadable, OSError) as error:
        raise InputError(f"--parent {parent}: {error}. Name the adapter that the run started from.") from None
    try:
        trained = matrices(adapter)
    except Unreadable as error:
        return weights_moved(Weights(unreadable=str(error)), Thresholds())
    if not all(np.isfinite(b).all() for b in trained.values()):
        message = "the adapter holds NaN or infinite values"
        return judged("weights", message, [reason("weights_not_finite", message)])
    if trained and all(np.array_equal(b, start.get(name, np.zeros_like(b))) for name, b in trained.items()):
        message = f"in all {len(trained)} modules, LoRA-B is what it was at the start"
        return judged("weights", message, [reason("weights_unchanged", message)])
    return cannot_tell("weights", f"{files[0].name} is not in PEFT's layout: convert the adapter to have it measured")


def _reworded(claim: Claim) -> Claim:
    reasons = [
        reason(found.code, found.message, OTHER_TRAINERS_REMEDIES.get(found.code, found.remedy))
        for found in claim.reasons
    ]
    return claim.replace(reasons=reasons)


def _parent_adapter(parent: Path, adapter: Path) -> Path:
    remedy = "Name the PEFT adapter that the run started from."
    if (start := find_adapter(parent)) is None:
        raise InputError(f"--parent {parent}: there is no adapter here. {remedy}")
    try:
        modules = read_adapter(start)
    except Unreadable as error:
        raise InputError(f"--parent {parent}: {error}. {remedy}") from None
    with suppress(Unreadable):  # That is the audited adapter's fault, and the claim reports it.
        if not same_layout(modules, read_adapter(adapter)):
            raise InputError(f"--parent {parent}: its modules or ranks differ from the adapter's. {remedy}")
    return start
