"""Writes and probes the model that `tuneproof export` asks for. Arguments: TRAINING MODEL TARGET TOKENS FORM."""

import json
import shutil
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoConfig, GenerationConfig
from transformers.utils import logging

from tuneproof.errors import Exit
from tuneproof.proof.claims import scored_model_is_the_trained_one
from tuneproof.proof.evidence import ADAPTER, EVIDENCE, Evidence, Reload
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim
from tuneproof.proof.weights import CONFIG
from tuneproof.stages.receipts import RECIPE
from tuneproof.workers.models.loading import DTYPES, model_class
from tuneproof.workers.models.log_probs import take_probe
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.rollouts.engine import probe_start, rendered_again


def export(training: Path, base: Path, target: Path, max_new_tokens: int, merge: bool) -> Claim:
    """Write the export and return the probe's claim on it. Like its users, this takes plain transformers and peft."""
    vision = json.loads((training / RECIPE).read_bytes())["runtime"].get("vision", False)
    evidence = Evidence.read(training / EVIDENCE)
    sequences = evidence.probe.sequences
    loader = model_class(AutoConfig.from_pretrained(base), vision)
    # A merged model is kept in fp32: half precision would round much of the adapter away.
    dtype = torch.float32 if merge else DTYPES[evidence.request.precision]
    model = loader.from_pretrained(base, dtype=dtype)
    start, model = probe_start(model, training, sequences, on_tree=False)
    proved = PeftModel.from_pretrained(model, training / ADAPTER)
    # The reference is taken again here, because the trainer's may be in another precision.
    probe = evidence.probe.model_copy(update={"start": start, "trained": take_probe(proved, sequences, on_tree=False)})
    if merge:
        proved.merge_and_unload().save_pretrained(target)
        del model, proved
        exported = loader.from_pretrained(target, dtype=dtype)
    else:
        config = json.loads((shutil.copytree(training / ADAPTER, target) / CONFIG).read_bytes())
        if not config["revision"]:  # A local base, which may have moved since.
            (target / CONFIG).write_text(json.dumps(config | {"base_model_name_or_path": str(base)}, indent=2))
        exported = PeftModel.from_pretrained(proved.unload(), target)
    renderer = Renderer.load(base, vision)
    (renderer.processor or renderer.tokenizer).save_pretrained(target)
    stops = {"eos_token_id": renderer.stop_ids, "pad_token_id": renderer.tokenizer.pad_token_id}
    GenerationConfig(max_new_tokens=max_new_tokens, do_sample=False, **stops).save_pretrained(target)
    trained = take_probe(exported, sequences, on_tree=False)
    prompt_ids = rendered_again(Renderer.load(target, vision), probe)
    reload = Reload(adapter=evidence.adapter, start=start, trained=trained, prompt_ids=prompt_ids)
    return scored_model_is_the_trained_one(evidence.model_copy(update={"probe": probe}), reload, Thresholds())


def main(training: str, base: str, target: str, max_new_tokens: str, form: str) -> Exit:
    logging.disable_progress_bar()
    claim = export(Path(training), Path(base), Path(target), int(max_new_tokens), merge=form == "merged")
    if claim.reasons:
        print(f"error: the export is not the trained model, so it was discarded. {claim.reasons[0]}", file=sys.stderr)
        return Exit.REJECTED
    print(f"Probe: {claim.measured}", file=sys.stderr)
    return Exit.FINE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
