"""Builds or pulls a container image. The workflow calls it before a run's first job, and `tuneproof setup` earlier."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from configparser import RawConfigParser
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

from tuneproof.errors import InputError
from tuneproof.runtime.containers import BASE_VARIABLE, containerfile, failure_mark
from tuneproof.shipped import shipped
from tuneproof.stages.placement import Image

PIP_PLACES = ("cert", "client-cert", "find-links", "index-url", "extra-index-url")
PIP_SETTINGS = (*PIP_PLACES, "no-index", "proxy", "trusted-host", "default-timeout", "timeout")
Command = Sequence[str | Path]


class NotMade(InputError):
    """An image could not be built or pulled."""


def create(image: Image, say: Callable[[str], None]) -> None:
    """Make the image's file, unless it is there."""
    if image.file.exists():
        return
    with FileLock(image.file.with_suffix(".lock")):
        if image.file.exists():
            return
        say(f"Making the image {image.file}. This takes some minutes, once.")
        log = image.file.with_suffix(".log")
        with tempfile.TemporaryDirectory(dir=image.file.parent) as scratch, log.open("w") as output:
            unfinished = Path(scratch, "image.sif")
            for step in _steps(image, unfinished):
                if subprocess.run(list(map(str, step)), stdout=output, stderr=output).returncode:
                    failure_mark(image).touch()
                    raise NotMade(f"the image for {image.lock} could not be made. See {log}.")
            unfinished.replace(image.file)
        failure_mark(image).unlink(missing_ok=True)


def _steps(image: Image, unfinished: Path) -> Iterator[Command]:
    apptainer = shutil.which("apptainer") or "singularity"
    if image.address:
        yield [apptainer, "build", unfinished, image.address]
        return
    tag = f"localhost/tuneproof:{image.file.stem}"
    archive = unfinished.with_suffix(".tar")
    secret = unfinished.with_name("pip")
    arguments = {"LOCK": image.lock, "BASE_IMAGE": os.environ.get(BASE_VARIABLE)}
    options = [f"--build-arg={name}={value}" for name, value in arguments.items() if value]
    options += [f"--volume={place}:{place}:ro" for place in _lend_pip_settings(secret)]
    options += [f"--secret=id=pip,src={secret}", "--isolation=chroot", "--network=host", "--layers=false"]
    yield ["podman", "build", *options, "--tag", tag, "--file", containerfile(image.lock), shipped("envs").parent]
    yield ["podman", "save", "--output", archive, tag]
    yield ["podman", "rmi", tag]
    yield [apptainer, "build", unfinished, f"docker-archive:{archive}"]


def _lend_pip_settings(secret: Path) -> set[Path]:
    """Write the host's mirror and certificates, for the build alone. Return the local paths that they name."""
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    pairs = (line.partition("=") for line in sorted(listing.splitlines(), key=lambda line: line.startswith(":env:")))
    settings = {key.rpartition(".")[2]: value[1:-1].replace("\\n", " ") for key, _, value in pairs}
    config = RawConfigParser()
    config["global"] = {key: value for key, value in settings.items() if key in PIP_SETTINGS}
    with secret.open("w") as file:
        config.write(file)
    named = [
        (key, unquote(word.removeprefix("file://"))) for key in PIP_PLACES for word in settings.get(key, "").split()
    ]
    # An index in a folder links to files beside that folder.
    places = (Path(word).parent if key.endswith("index-url") else Path(word) for key, word in named if word[0] == "/")
    return {place for place in places if place.exists() and place != place.parent}
