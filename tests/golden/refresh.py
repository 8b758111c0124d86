"""`make code-lock`: brings the code lock up to date with the source.

The arguments name the modules that now compute something else. Each worker that imports one gets its digest as its
new identity, so users' stages run again. Other edited workers keep theirs if the golden runs give the stored results.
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
from tuneproof.stages.stage import SNAPSHOT_SCORER
from tuneproof.workers import stages as stage_workers

STORED = Path(__file__).with_name("results.json")
TOLERANCE = {"rel_tol": 1e-3, "abs_tol": 1e-5}
"""This leaves room for another processor's rounding."""


def workers():
    """Return every module whose identity goes into a recipe: the stages', the trainers, and two that they rely on."""
    stages = [f"stages.{module.name}" for module in pkgutil.iter_modules(stage_workers.__path__)]
    trainers = [f"{backend}.{name}" for name, method in METHODS.items() for backend in method.backends]
    return sorted([ENGINE, SNAPSHOT_SCORER, *(f"tuneproof.workers.{name}" for name in stages + trainers)])


def differences(stored, values):
    """Return the names of the values that are not the stored ones."""
    return [name for name in stored if not agree(stored[name], values.get(name))]


def agree(stored, value):
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(agree, stored, value))
    if isinstance(stored, float) and isinstance(value, float):
        return math.isclose(stored, value, **TOLERANCE)
    return stored == value


def refreshed(lock, digests, named, disagreeing):
    """Return the new lock, given today's digests, the modules that were named, and those whose golden runs differ."""
    entries = {}
    for worker, source in digests.items():
        entry = lock.get(worker, {"source": None, "identity": source})
        # The cause of a difference may lie in shared code, so until it is named, every edited worker is suspect.
        is_suspect = imports_any(worker, disagreeing) if named else bool(disagreeing)
        is_renewed = imports_any(worker, named) or (is_suspect and entry["source"] != source)
        entries[worker] = {"source": source, "identity": source if is_renewed else entry["identity"]}
    return entries


def imports_any(worker, modules):
    return bool(source_files(worker) & set(map(module_file, modules)))


def repeat_and_store(with_verl):
    """Repeat the golden runs, store the results that are new or differ, and return the modules of those that differ."""
    with tempfile.TemporaryDirectory() as folder:
        results = repeat_golden_runs(Path(folder), with_verl)
    stored, disagreeing = json.loads(STORED.read_text()), set()
    for name, (module, values) in results.items():
        for field in (fields := differences(stored.setdefault(name, values), values)):
            print(f"{name}: {field} was {stored[name][field]}, and is {values.get(field)}")
        if fields:
            stored[name] = values
            disagreeing.add(module)
    lines = [f" {json.dumps(name)}: {json.dumps(stored[name])}" for name in sorted(stored)]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return disagreeing


def main(named):
    lock, digests = read_code_lock(), {worker: source_digest(worker) for worker in workers()}
    if missing := [module for module in [*lock, *named] if not module_file(module).exists()]:
        sys.exit(f"error: there is no module {missing[0]}. If it moved, give it its new name in {CODE_LOCK}.")
    if unused := [module for module in named if not any(imports_any(worker, [module]) for worker in digests)]:
        sys.exit(f"error: no worker imports {unused[0]}, so naming it would renew nothing.")
    stale = [worker for worker, source in digests.items() if lock.get(worker, {}).get("source") != source]
    disagreeing = repeat_and_store(with_verl=any(".verl." in worker for worker in stale)) if stale else set()
    entries = refreshed(lock, digests, named, disagreeing)
    CODE_LOCK.write_text(json.dumps(entries, indent=1) + "\n")
    for worker, entry in entries.items():
        is_kept = entry["identity"] == lock.get(worker, {}).get("identity")
        print(f"{worker}: {'keeps its identity' if is_kept else 'has a new identity, so its stages run again'}")


if __name__ == "__main__":
    main(sys.argv[1:])
