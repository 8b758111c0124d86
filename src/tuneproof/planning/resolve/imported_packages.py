"""Identifies the packages that a user's code imports, for task_code.py. None of them is run.

A package that pip installed counts with all that it requires. Any other, such as one on PYTHONPATH or an editable
install, counts by the files in its folder, and its imports are followed in turn.
"""

import base64
import csv
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tuneproof.runtime.software import public_version
from tuneproof.stages.imports import imports_of
from tuneproof.storage import digest, file_digest, files_under
from tuneproof.tasks.user.child import locate
from tuneproof.tasks.user.code import code_digest, user_python

SMALL_MODULE_BYTES = 200_000
"""Up to this size, an installed module is searched for imports that it does not declare, as trl.rewards has."""
NOT_COUNTED = {*sys.stdlib_module_names, "tuneproof"}
"""tuneproof's own code counts through the code lock."""
CODE_SUFFIXES = (".py", ".so")


class ImportedPackages:
    """Finds what some `scripts` and `modules` need beyond the task's `own` files, whose imports count too."""

    def __init__(self, scripts: list[Path], modules: Iterable[str], own: set[Path], pipeline_folder: Path) -> None:
        self.identities: dict[str, str] = {}
        """Each package's version, or the digest of its files, or both."""
        self.files: dict[Path, str] = {}
        """While these files keep their digests, the packages are those that were planned."""
        self._pipeline_folder = pipeline_folder
        self._installed: dict[str, Path] = {}
        self._required: set[tuple[str, frozenset[str]]] = set()
        self._source_folders: set[Path] = set()
        self._record = cache(_record_of)
        readers = {*scripts, *(file for file in own if file.suffix == ".py")}
        names = {name for file in readers for name in _imported_by(file)}
        names -= {name for name in names for script in scripts if _is_among(name, script.parent, own)}
        self._follow(
            dict.fromkeys([*names, *modules], True), [script.parent for script in scripts if script not in own]
        )

    def add_program(self, script: Path) -> None:
        """Add a command's script. Its first line does not count, because pip writes this machine's Python there."""
        self.identities[f"{script.name} on the PATH"] = digest(script.read_bytes().partition(b"\n")[2].hex())
        self.files[script] = code_digest(script)

    def add_modules(self, modules: Iterable[str], first_folder: Path) -> None:
        """Add modules that are looked for in `first_folder` before anywhere else."""
        self._follow(dict.fromkeys(modules, True), [first_folder])

    def _follow(self, waiting: dict[str, bool], first_folders: list[Path]) -> None:
        """Add the modules in `waiting`, which also says whether code of the user's imports each."""
        seen: set[tuple[str, bool]] = set()
        while names := [name for name, _ in sorted(waiting.items() - seen) if name.split(".")[0] not in NOT_COUNTED]:
            seen |= waiting.items()
            search_path, found = locate_modules(names, first_folders)
            self._installed = self._installed or _distributions(search_path)
            current, waiting = waiting, {}
            for name, (module, origin) in found.items():
                for imported, is_by_the_user in self._add(name, module, Path(origin), current[name]):
                    waiting[imported] = waiting.get(imported, False) or is_by_the_user

    def _add(self, name: str, module: str, origin: Path, is_by_the_user: bool) -> Iterator[tuple[str, bool]]:
        """Add the package that holds `name`, and yield the imports to follow. `origin` is the file of its `module`."""
        if not origin.is_file():  # It lies in a zip archive.
            archive = next(path for path in origin.parents if path.exists())
            self._add_source(module.split(".")[0], archive)
            return
        top = origin.parent if origin.stem == "__init__" else origin
        for namespace in reversed(module.split(".")[:-1]):
            top = top.parent if top.parent.name == namespace else top
        chain = list(_files_along(name, module, origin))
        listed = origin.relative_to(top.parent).as_posix()
        beside = {key: info for key, info in self._installed.items() if info.parent == top.parent}
        owner = next((key for key, info in beside.items() if listed in self._record(info)), None)
        if owner:
            self._add_installed(owner, frozenset())
        else:
            self._add_source(module.split(".")[0], top)
        is_published = bool(owner) and not _is_from_a_folder(beside[str(owner)])
        if is_published:
            chain = _if_small(*chain[-1]) if is_by_the_user else []
        for file, package in chain:
            self.files[file] = code_digest(file)
            yield from ((imported, not is_published) for imported in _imported_by(file, package))

    def _add_source(self, name: str, top: Path) -> None:
        if top in self._source_folders:
            return
        self._source_folders.add(top)
        files = list(files_under(top, is_skipped=lambda entry: entry.startswith(".") or entry == "__pycache__"))
        if self._pipeline_folder.is_relative_to(top.resolve()):  # Its other files are pipelines, data and results.
            files = [file for file in files if file.suffix in CODE_SUFFIXES]
        digests = {file: code_digest(file) for file in files}
        content = digest({file.relative_to(top).as_posix(): digests[file] for file in files})
        info = self._installed.get(canonicalize_name(name))
        version = PathDistribution(info).version if info and info.parent == top.parent else None
        # A namespace package may have several folders.
        self.identities[name] = digest([self.identities.get(name), version, content])
        self.files |= digests

    def _add_installed(self, name: str, extras: frozenset[str]) -> None:
        if (name, extras) in self._required or name in NOT_COUNTED or not (info := self._installed.get(name)):
            return
        self._required.add((name, extras))
        distribution, record = PathDistribution(info), self._record(info)
        edited = dict(_edited_files(info, record))
        # A wheel with compiled code differs from platform to platform, where its version does not.
        is_compiled = "Root-Is-Purelib: false" in (distribution.read_text("WHEEL") or "")
        counted = edited if is_compiled and not _is_from_a_folder(info) else record | edited
        version = public_version(distribution.version or "")
        self.identities[name] = f"{version} {digest(counted)[:12]}" if counted else version
        watched = [info / "RECORD", *(info.parent / file for file in edited)]
        self.files |= {file: code_digest(file) for file in watched if file.is_file()}
        for text in distribution.requires or ():
            with suppress(InvalidRequirement):
                needed = Requirement(text)
                if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in {"", *extras}):
                    self._add_installed(canonicalize_name(needed.name), frozenset(needed.extras))


def locate_modules(names: list[str], first_folders: list[Path]) -> tuple[list[str], dict[str, list[str]]]:
    """Ask a Python that is started as the one that runs users' code. This process has other folders on its path."""
    path = os.pathsep.join(filter(None, [*map(str, first_folders), os.environ.get("PYTHONPATH")]))
    command = [user_python().executable, "-B", "-P", locate.__file__]
    output = subprocess.check_output(command, input=json.dumps(names).encode(), env=os.environ | {"PYTHONPATH": path})
    answer = json.loads(output.splitlines()[-1])
    return answer["path"], answer["found"]


def _imported_by(file: Path, package: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the full names of what a file imports. Without its `package`, relative imports are left out."""
    with suppress(SyntaxError, ValueError):  # It is compiled, or Python will say what is wrong with it.
        for level, parts in imports_of(file):
            if level <= len(package):
                yield ".".join([*(package[: len(package) - level + 1] if level else ()), *parts])


def _is_among(name: str, folder: Path, own: set[Path]) -> bool:
    """Tell whether the module is one of the `own` files, as a script in `folder` finds it."""
    parts = name.split(".")
    modules = [folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
    return any({module.with_name(f"{module.name}.py"), module / "__init__.py"} & own for module in modules)


def _files_along(name: str, module: str, origin: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield the files that importing `name` runs, from its `module`'s `origin` on, each with its package's name."""
    package, folder = tuple(module.split(".")), origin.parent
    if origin.stem != "__init__":
        yield origin, package[:-1]
        return
    yield origin, package
    for part in name.split(".")[len(package) :]:
        if (file := folder / f"{part}.py").is_file():
            yield file, package
        package, folder = (*package, part), folder / part
        if (file := folder / "__init__.py").is_file():
            yield file, package


def _if_small(file: Path, package: tuple[str, ...]) -> list[tuple[Path, tuple[str, ...]]]:
    """Return the Python files of a module or a package, each with its package's name, unless they are large."""
    size, found = 0, []
    for path in file.parent.rglob("*.py") if file.stem == "__init__" else [file]:
        if (size := size + path.stat().st_size) > SMALL_MODULE_BYTES:
            return []
        found.append((path, (*package, *path.parent.relative_to(file.parent).parts)))
    return found


def _distributions(search_path: list[str]) -> dict[str, Path]:
    """Return the .dist-info folder of each installed distribution. The first on the path counts."""
    folders = [info for entry in reversed(search_path) for info in sorted(Path(entry).glob("*.dist-info"))]
    return {canonicalize_name(info.stem.partition("-")[0]): info for info in folders}


def _is_from_a_folder(info: Path) -> bool:
    """Tell whether it was installed from a folder, a file or a repository, where its version says little."""
    return (info / "direct_url.json").exists()


def _record_of(info: Path) -> dict[str, str]:
    """Return the hash with which each file was installed. Files that the installer itself wrote are left out."""
    rows = csv.reader((PathDistribution(info).read_text("RECORD") or "").splitlines())
    hashes = {row[0]: "".join(row[1:2]) for row in rows if row}
    return {file: hashes[file] for file in hashes if not (file.startswith(("..", info.name)) or file.endswith(".pyc"))}


def _edited_files(info: Path, record: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the files that differ from the record, with their hashes. Only those written since it are read."""
    installed_at, root = (info / "RECORD").stat().st_mtime_ns if record else 0, str(info.parent)
    for file, recorded in record.items():
        with suppress(OSError):
            if not recorded or os.stat(f"{root}/{file}").st_mtime_ns >= installed_at:  # noqa: PTH116
                encoded = base64.urlsafe_b64encode(bytes.fromhex(file_digest(info.parent / file))).decode()
                if (found := f"sha256={encoded.rstrip('=')}") != recorded:
                    yield file, found
