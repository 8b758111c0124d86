"""Writes and probes the model that `tuneproof export` asks for.

Arguments: TRAINING MODEL DESTINATION TOKENS FORM ORDER, of which the last is the file of an `ExportOrder`.
"""

import json
import sys
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from tuneproof.errors import Exit, InputError
from tuneproof.proof.claims import scored_model_is_the_trained_one
from tuneproof.proof.evidence import ADAPTER, EVIDENCE, Evidence, Reload
from tuneproof.proof.loading import loaded_model_is_the_trained_one
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim
from tuneproof.proof.weights import CONFIG
from tuneproof.stages.handover import LOADING, ExportOrder, Loading, Usage
from tuneproof.stages.receipts import RECIPE
from tuneproof.stages.recipes import Runtime
from tuneproof.streams import harmless
from tuneproof.workers.commands.defaults import prompts_as_scored, save_generation_config, save_tokenizer
from tuneproof.workers.commands.gguf import add_gguf, check_converter
from tuneproof.workers.models.chat_template import QUESTION
from tuneproof.workers.models.loading import load_adapter, load_weights, model_class, save_adapter
from tuneproof.workers.models.log_probs import probe_rows, take_probe
from tuneproof.workers.models.nf4 import compute_in_fp32, dequantize_into
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.rollouts.engine import probe_start, rendered_again


def export(training: Path, base: Path, destination: Path, max_new_tokens: int, merge: bool, usage: Usage) -> Claim:
    """Write the export and return the probe's claim on it. Like its users, this takes plain transformers and peft."""
    runtime = _runtime(training)
    evidence = Evidence.read(training / EVIDENCE)
    rows = probe_rows(evidence.probe.sequences, evidence.probe.scored)
    # A merged model is kept in fp32: narrower weights would round much of the adapter away.
    in_fp32 = runtime.replace(precision="fp32", quantization=None)
    model = _load(base, in_fp32 if merge and not runtime.quantization else runtime)
    if merge and runtime.quantization:  # It was loaded in the run's precision, which decides the 4-bit weights.
        compute_in_fp32(model)
    start, model = probe_start(model, training, rows, on_tree=False)
    proved = load_adapter(model, training / ADAPTER)
    # Once the adapter as loaded here has met the trainer's probe, it is the reference, which rounds as the export does.
    probe = evidence.probe.replace(start=start, trained=take_probe(proved, rows, on_tree=False))
    if (loaded := loaded_model_is_the_trained_one(evidence, probe.trained)).reasons:
        return loaded
    if merge:
        if runtime.quantization:
            dequantize_into(model := _load(base, in_fp32), proved.unload())
            proved = load_adapter(model, training / ADAPTER)
        proved.merge_and_unload().save_pretrained(destination)
        del model, proved
        exported = _load(destination, in_fp32)
    else:
        _write_adapter(proved, base, destination)
        exported = PeftModel.from_pretrained(proved.unload(), destination, strict_adapter_check="error")
    renderer = Renderer.load(base, runtime.vision)
    save_tokenizer(renderer, usage, destination)
    save_generation_config(renderer, usage, max_new_tokens, destination)
    for file in destination.glob("*config.json"):
        file.write_text(json.dumps(json.loads(file.read_bytes(), object_hook=_without_paths), indent=2) + "\n")
    if not prompts_as_scored(Renderer.load(destination, runtime.vision), renderer, usage):
        raise InputError(
            f"{base}: its chat template does not take the task's settings as defaults, so an export would not answer "
            f"as it was scored. Use the adapter in {training / ADAPTER}, and pass the system message yourself."
        )
    trained, prompt_ids = take_probe(exported, rows, on_tree=False), rendered_again(renderer, probe)
    reload = Reload(adapter=evidence.adapter, start=start, trained=trained, prompt_ids=prompt_ids)
    return scored_model_is_the_trained_one(evidence.replace(probe=probe), reload, Thresholds())


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the paths that a base model's configs kept from wherever it was saved, such as `_name_or_path`."""
    paths = [key for key in config if key.endswith(("path", "_dir", "_file")) and Path(str(config[key])).is_absolute()]
    return {key: value for key, value in config.items() if key not in paths}


def _runtime(training: Path) -> Runtime:
    return Runtime.model_validate(json.loads((training / RECIPE).read_bytes())["runtime"] | {"device": "cpu"})


def _load(folder: Path, runtime: Runtime) -> Any:
    return load_weights(folder, AutoConfig.from_pretrained(folder, trust_remote_code=False), runtime)


def _write_adapter(proved: Any, base: Path, destination: Path) -> None:
    """Save the adapter with a config by which peft's Auto classes find its base, and load it in the right class."""
    save_adapter(proved, destination)
    config, model = json.loads((destination / CONFIG).read_bytes()), proved.get_base_model()
    if not config["revision"]:  # A local base. Its path is private, and peft would look for a bare name on the hub.
        config["base_model_name_or_path"] = f"./{base.name}"
    if AutoModelForCausalLM._model_mapping.get(type(model.config), None) is not type(model):
        # peft 0.22 heeds `auto_mapping` only where there is no task type.
        config["task_type"] = None
        config["auto_mapping"] = {"base_model_class": type(model).__name__, "parent_library": "transformers"}
    (destination / CONFIG).write_text(json.dumps(config, indent=2))


def _loading(base: Path, destination: Path, vision: bool) -> Loading:
    """Find out which class loads the export, and whether its chat template shows a content that is a string."""
    renderer = Renderer.load(destination, vision)
    try:
        text = (renderer.processor or renderer.tokenizer).apply_chat_template([QUESTION.as_chat()], tokenize=False)
    except Exception:  # A template is a program, and can raise anything.
        text = ""
    auto_class = model_class(AutoConfig.from_pretrained(base, trust_remote_code=False), vision).__name__
    adapter = json.loads((destination / CONFIG).read_bytes()) if (destination / CONFIG).exists() else {}
    local_base = None if adapter.get("revision") else adapter.get("base_model_name_or_path")
    return Loading(auto_class=auto_class, takes_parts=QUESTION.content not in text, local_base=local_base)


def main(training_folder: str, base_folder: str, folder: str, max_new_tokens: str, form: str, order_file: str) -> Exit:
    logging.disable_progress_bar()
    training, base, destination = Path(training_folder), Path(base_folder), Path(folder)
    order = ExportOrder.read(Path(order_file))
    try:
        flags = check_converter(order.gguf, base) if order.gguf else []
        claim = export(training, base, destination, int(max_new_tokens), form == "merged", order.usage)
        if claim.reasons:
            why = claim.reasons[0]
            print(f"error: the export is not the trained model, so it was discarded. {why}", file=sys.stderr)
            return Exit.REJECTED
        print(f"Probe: {claim.measured}", file=sys.stderr)
        if order.gguf:
            add_gguf(order.gguf, order.usage, base, destination, flags)
    except InputError as error:
        print(f"error: {harmless(str(error))}", file=sys.stderr)
        return Exit.BAD_INPUT
    _loading(base, destination, _runtime(training).vision).write(Path(order_file).with_name(LOADING))
    return Exit.FINE
