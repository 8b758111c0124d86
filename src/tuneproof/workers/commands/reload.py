"""Takes the reload probe in a fresh process, for `with_proof`. Arguments: FOLDER MODEL REVISION DEVICE PRECISION."""

import sys
from pathlib import Path

from tuneproof.proof.evidence import reload_path
from tuneproof.runtime.models import fetch, resolve_model
from tuneproof.stages.recipes import HubModel, Runtime
from tuneproof.workers.rollouts.engine import LocalEngine


def main(folder: str, name: str, revision: str, device: str, precision: str) -> None:
    model = Path(name)
    if not model.is_dir():
        pinned, _ = resolve_model(f"{name}@{revision}", Path.cwd())
        assert isinstance(pinned, HubModel)
        model = fetch(pinned)
    runtime = {"device": device, "precision": precision, "gpus": device == "cuda", "fast_path": False, "software": {}}
    if reload := LocalEngine(model, Runtime.model_validate(runtime), Path(folder)).reload:
        reload.write(reload_path(Path(folder), "own"))


if __name__ == "__main__":
    main(*sys.argv[1:])
