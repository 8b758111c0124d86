"""`make code-lock`: brings the code lock up to date with the source. See CONTRIBUTING.md, "The code lock"."""

import argparse
import json
import math
import os
import pkgutil
import sys
import tempfile
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")  # torch and huggingface_hub read these when imported.


from golden.executed import Executed
from golden.runs import ENGINE, repeat_golden_runs
from tuneproof.methods.registry import METHODS
from tuneproof.shipped import PACKAGE
from tuneproof.stages.code_lock import (
    CODE_LOCK,
    CodeLock,
    LockedFile,
    content_of,
    meaning_of,
    module_file,
    name_of,
    read_code_lock,
    source_files,
)
from tuneproof.stages.stage import SNAPSHOT_SCORER
from tuneproof.tasks.graders.built_in import MODULES
from tuneproof.workers import stages as stage_workers

STORED = Path(__file__).with_name("results.json")
TOLERANCE = {"rel_tol": 1e-3, "abs_tol": 1e-5}
"""This leaves room for another processor's rounding."""


def locked_modules():
    """Return every module whose identity goes into a recipe: stages, trainers, graders, and two that they rely on."""
    stages = [f"stages.{module.name}" for module in pkgutil.iter_modules(stage_workers.__path__)]
    trainers = [f"{backend}.{name}" for name, method in METHODS.items() for backend in method.backends]
    return sorted(
        {ENGINE, SNAPSHOT_SCORER, *MODULES.values(), *(f"tuneproof.workers.{name}" for name in stages + trainers)}
    )


def differences(stored, values):
    """Return the names of the values that are not the stored ones."""
    return [name for name in stored if not agree(stored[name], values.get(name))]


def agree(stored, value):
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(agree, stored, value))
    if isinstance(stored, float) and isinstance(value, float):
        return math.isclose(stored, value, **TOLERANCE)
    return stored == value


def locked_files(lock, executed):
    """Return the lock's entries for today's files. One that means what it did keeps its digest of the unchecked."""
    return {
        name: LockedFile(
            content_of(name),
            meaning_of(name),
            executed.unchecked(PACKAGE / name) if lock.is_edited(name) else lock.files[name].unchecked,
        )
        for name in sorted(set().union(*map(source_files, locked_modules())))
    }


def reasons_to_renew(lock, files, same, changed, disagreeing):
    """Return why each locked module needs a new identity, for those that do.

    `same` and `changed` are the files that the developer named, and `disagreeing` the modules whose results differ.
    """
    unchecked = {
        name for name in files if name not in lock.files or files[name].unchecked != lock.files[name].unchecked
    }
    differing = {name_of(module_file(module)) for module in disagreeing}
    reasons = {}
    for module in locked_modules():
        source, edits = source_files(module), lock.edits(module)
        # The cause of a difference may lie in shared code, so until it is named, every edited module is suspect.
        is_suspect = source & differing if changed else differing
        if module not in lock.identities:
            reasons[module] = "it is new"
        elif source & changed:
            reasons[module] = "it imports a module in CHANGED"
        elif edits and is_suspect:
            reasons[module] = "it was edited, and the golden runs differ"
        elif unseen := edits & unchecked - same:
            reasons[module] = f"the golden runs do not execute the edits of {', '.join(sorted(unseen))}"
    return reasons


def repeat_and_store(with_verl, executed):
    """Repeat the golden runs, store the results that are new or differ, and return the modules of those that differ."""
    with tempfile.TemporaryDirectory() as folder:
        results = repeat_golden_runs(Path(folder), with_verl, executed.watching())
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


def files_of(names):
    """Return the source files of the modules and packages with these dotted names."""
    files = set()
    for name in names:
        file = module_file(name)
        found = [file] if file.is_file() else list(file.with_suffix("").rglob("*.py"))
        if not found:
            sys.exit(f"error: there is no module or package {name}. Write it as in an import, from `tuneproof` on.")
        files.update(map(name_of, found))
    return files


def write(lock):
    files = {name: " ".join(digests) for name, digests in lock.files.items()}
    CODE_LOCK.write_text(json.dumps({"identities": lock.identities, "files": files}, indent=1) + "\n")


def main(same, changed):
    lock, modules, executed = read_code_lock(), locked_modules(), Executed(PACKAGE)
    if gone := sorted(lock.identities.keys() - set(modules)):
        sys.exit(f"error: no recipe names {gone[0]} any more. In {CODE_LOCK}, give it its new name, or delete it.")
    if unused := [name for name in changed if not any(files_of([name]) & source_files(each) for each in modules)]:
        sys.exit(f"error: {unused[0]} counts in no identity, so naming it would renew nothing.")
    same, changed = files_of(same), files_of(changed)
    stale = list(filter(lock.edits, modules))
    disagreeing = repeat_and_store(any(".verl." in module for module in stale), executed) if stale else set()
    files = locked_files(lock, executed)
    reasons = reasons_to_renew(lock, files, same, changed, disagreeing)
    write(CodeLock({each: lock.renewed(each) if each in reasons else lock.identities[each] for each in modules}, files))
    for module, reason in reasons.items():
        print(f"{module} has a new identity, so its stages run again: {reason}.")
    print(f"{len(modules) - len(reasons)} of {len(modules)} modules keep their identities.")
    if reasons and not (changed or disagreeing):
        print(f'If your edits change no result: `git restore {CODE_LOCK}`, then `make code-lock SAME="MODULE ..."`.')


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--same", nargs="*", default=[], help="modules or packages whose edits change no result")
    parser.add_argument("--changed", nargs="*", default=[], help="modules or packages that compute something else")
    main(**vars(parser.parse_args()))
