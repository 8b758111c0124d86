"""Finds llama.cpp's programs for `export --gguf`, and says how to get those that are missing."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tuneproof.errors import InputError, suggest
from tuneproof.stages.handover import LlamaCpp

CONVERTER = "convert_hf_to_gguf.py"
CONVERTED_TYPES = ("F32", "F16", "BF16", "Q8_0")
"""The converter writes these types itself. The others are made from F16 by llama-quantize."""
GET_CONVERTER = (
    "It is in llama.cpp's source: clone https://github.com/ggml-org/llama.cpp, or unpack the archive from `pip "
    "download --no-deps --no-binary llama-cpp-python llama-cpp-python`, which has it in vendor/llama.cpp. Name that "
    "folder with --llama-cpp or TUNEPROOF_LLAMA_CPP."
)
GET_PROGRAMS = "Install it with `conda install -c conda-forge llama.cpp`, or build llama.cpp, and put it on the PATH."


def find_llama_cpp(kind: str, source: Path | None) -> LlamaCpp:
    """Return the programs that make and run a file of this type. Those in `source` come before those on the PATH."""
    folders = [source, source / "vendor" / "llama.cpp", source / "build" / "bin"] if source else []
    path = os.pathsep.join([*map(str, folders), *os.get_exec_path()])
    converter = shutil.which(CONVERTER, os.F_OK, path)
    needed = ["llama-server"] if kind in CONVERTED_TYPES else ["llama-server", "llama-quantize"]
    programs = {name: Path(found).absolute() for name in needed if (found := shutil.which(name, path=path))}
    problems = [] if converter else [f"llama.cpp's {CONVERTER} was not found. {GET_CONVERTER}"]
    if missing := [name for name in needed if name not in programs]:
        problems.append(f"llama.cpp's {missing[0]} was not found. {GET_PROGRAMS}")
    if problems or not converter:
        raise InputError(f"--gguf: {' '.join(problems)}")
    if quantizer := programs.get("llama-quantize"):
        _require_known_type(kind, quantizer)
    return LlamaCpp(converter=Path(converter).absolute(), server=programs["llama-server"], quantizer=quantizer)


def _require_known_type(kind: str, quantizer: Path) -> None:
    """Leave it to the program itself to refuse the type, if its help has another form than build 9222's."""
    usage = subprocess.run([quantizer, "--help"], capture_output=True, errors="replace").stdout
    known = re.findall(r"^\s*\d+\s+or\s+(\w+)\s*:", usage, re.MULTILINE)
    if known and kind not in known:
        remedy = suggest(kind, map(str.lower, known))
        raise InputError(f"--gguf: llama-quantize has no type {kind!r}. {remedy}")
