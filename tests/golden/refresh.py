"""`make code-lock`: brings the code lock up to date with the source.

A worker whose source changed keeps its identity if the golden runs still give the stored results. Otherwise, or if it
imports a module that is named as an argument, its identity becomes its new digest, and users' stages run again.
"""

import json
import math
import os
import pkgutil
import sys
import tempfile
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")  # torch and huggingface_hub read these when imported.


from golden.runs import ENGINE, repeat_golden_runs
from tuneproof.methods.registry import METHODS
from tuneproof.stages.code_lock import CODE_LOCK, module_file, read_code_lock, source_digest, source_files
from tuneproof.workers import stages as stage_workers

STORED = Path(__file__).with_name("results.json")
TOLERANCE = {"rel_tol": 1e-3, "abs_tol": 1e-5}
"""This leaves room for another processor's rounding."""


def workers():
    """Return every module whose identity goes into a recipe: the stages', the trainers and the evaluation engine."""
    stages = [f"stages.{module.name}" for module in pkgutil.iter_modules(stage_workers.__path__)]
    trainers = [f"{backend}.{name}" for name, method in METHODS.items() for backend in method.backends]
    return sorted([ENGINE, *(f"tuneproof.workers.{name}" for name in stages + trainers)])


def differences(stored, values):
    """Return the names of the values that are not the stored ones."""
    return [name for name in stored if not agree(stored[name], values.get(name))]


def agree(stored, value):
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(agree, stored, value))
    if isinstance(stored, float) and isinstance(value, float):
        return math.isclose(stored, value, **TOLERANCE)
    return stored == value


def refreshed(lock, digests, changed_modules):
    """Return the new lock, given each worker's digest today and the modules whose computation changed."""
    changed_files = {module_file(module) for module in changed_modules}
    entries = {}
    for worker, source in digests.items():
        entry = lock.get(worker)
        is_same = entry and (entry["source"] == source or not changed_files & source_files(worker))
        entries[worker] = {"source": source, "identity": entry["identity"] if is_same else source}
    return entries


def main(named_modules):
    lock, digests = read_code_lock(), {worker: source_digest(worker) for worker in workers()}
    if missing := [module for module in [*lock, *named_modules] if not module_file(module).exists()]:
        sys.exit(f"error: there is no module {missing[0]}. If it moved, give it its new name in {CODE_LOCK}.")
    stale = [worker for worker, source in digests.items() if lock.get(worker, {}).get("source") != source]
    if not stale:
        print("The code lock is up to date.")
        return

    with tempfile.TemporaryDirectory() as folder:
        results = repeat_golden_runs(Path(folder), with_verl=any(".verl." in worker for worker in stale))
    stored, changed_modules = json.loads(STORED.read_text()), set(named_modules)
    for name, (module, values) in results.items():
        for field in differences(stored.get(name, {}), values):
            print(f"{name}: {field} was {stored[name][field]}, and is {values.get(field)}")
            changed_modules.add(module)
        if name not in stored or differences(stored[name], values):
            stored[name] = values

    entries = refreshed(lock, digests, changed_modules)
    for worker in stale:
        is_kept = entries[worker]["identity"] == lock.get(worker, {}).get("identity")
        print(f"{worker}: {'keeps its identity' if is_kept else 'has a new identity, so its stages run again'}")
    lines = [f" {json.dumps(name)}: {json.dumps(stored[name])}" for name in sorted(stored)]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    CODE_LOCK.write_text(json.dumps(entries, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
