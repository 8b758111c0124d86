"""Builds or pulls a container image. The workflow calls it before a run's first job, and `tuneproof setup` earlier."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from configparser import RawConfigParser
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from filelock import FileLock

from tuneproof.errors import InputError
from tuneproof.runtime import locks
from tuneproof.runtime.containers import base_image, failure_mark, find_apptainer, mount
from tuneproof.shipped import shipped
from tuneproof.stages.placement import Image
from tuneproof.storage import digest

PIP_PLACES = ("cert", "client-cert", "find-links", "index-url", "extra-index-url")
PIP_SETTINGS = (*PIP_PLACES, "no-index", "proxy", "trusted-host", "default-timeout", "timeout")
SITE_BINDS = re.compile(r"(APPTAINER|SINGULARITY)_(BIND|BINDPATH|MOUNT)")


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
        log, unfinished = image.file.with_suffix(".log"), image.file.with_suffix(".unfinished")
        # A CUDA image is too large for many a /tmp.
        room = Path(os.environ.get("APPTAINER_TMPDIR") or image.file.parent, f"building-{digest(str(image.file))[:12]}")
        try:
            shutil.rmtree(room, ignore_errors=True)  # A build that was killed has left gigabytes there.
            room.mkdir(mode=0o700, parents=True)
            with log.open("w") as output:
                builder = _Builder(room, output)
                builder.run("build", "--force", unfinished, image.address or builder.installed(image.lock))
                if not image.address:  # Without FUSE, a user can build an image and yet not start it.
                    builder.run("exec", "--contain", unfinished, "true")
            unfinished.replace(image.file)
        except subprocess.CalledProcessError:
            failure_mark(image).touch()
            raise NotMade(f"the image for {image.lock} could not be made. See {log}.") from None
        except OSError as error:
            failure_mark(image).touch()
            raise NotMade(f"the image for {image.lock} could not be made in {room}: {error.strerror}.") from None
        finally:
            shutil.rmtree(room, ignore_errors=True)
            unfinished.unlink(missing_ok=True)
        failure_mark(image).unlink(missing_ok=True)


class _Builder:
    """Installs into an unpacked base image. A definition file's `%post` would need root, or its imitation."""

    def __init__(self, scratch: Path, log: IO[str]) -> None:
        self._scratch, self._log = scratch, log

    def run(self, *arguments: str | Path) -> None:
        # What a site binds into every container has no place to go in a writable one.
        variables = {name: value for name, value in os.environ.items() if not SITE_BINDS.fullmatch(name)}
        variables["APPTAINER_TMPDIR"] = str(self._scratch)
        command = [find_apptainer() or "apptainer", *map(str, arguments)]
        subprocess.run(command, env=variables, stdout=self._log, stderr=self._log, check=True)

    def installed(self, lock: str) -> Path:
        """Return a folder that holds the base image, with the lock's packages in /opt/env."""
        root, work = self._scratch / "root", self._scratch / "work"
        for name in ("containers", "envs"):  # `work/tmp` is the build's /tmp.
            shutil.copytree(shipped(name), work / "tmp" / name, copy_function=shutil.copyfile)
        self.run("build", "--sandbox", "--fix-perms", root, base_image())
        inside = ["exec", "--contain", "--cleanenv", "--pwd", "/", "--workdir", str(work)]
        try:
            self.run(*inside, root, "sh", "/tmp/containers/tools.sh", "check", lock)
        except subprocess.CalledProcessError:  # Only a base of the user's own can lack them.
            as_root = ["--fakeroot"] if os.getuid() else []
            self.run(*inside, *as_root, "--writable", root, "sh", "/tmp/containers/tools.sh", "add", lock)

        (root / "opt/env").mkdir(parents=True)
        inside += mount(root / "opt/env", "/opt/env", is_writable=True)
        for place in sorted(_lend_pip_settings(work / "tmp/pip.conf")):
            inside += mount(place, place)
        self.run(*inside, root, "sh", "/tmp/containers/install.sh", *locks.pip_arguments(lock, Path("/tmp/envs")))
        shutil.copy(shipped("containers/environment.sh"), root / ".singularity.d/env/91-tuneproof.sh")
        return root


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
