"""`tuneproof setup`: builds the virtual environments and images that a first run would otherwise wait for."""

import sys
from typing import Literal

from tuneproof.errors import InputError
from tuneproof.runtime import containers, images, locks
from tuneproof.runtime.backends import BACKENDS, needed_locks
from tuneproof.runtime.devices import choose_device

NAMES = [backend.lock(device) for backend in BACKENDS.values() for device in ("cpu", "cuda")]


def set_up(names: list[str], only: Literal["environments", "images"] | None) -> None:
    """Build what is not there yet, and print each path. Without names, build what runs on this machine use."""
    for name in names:
        if name not in NAMES:
            raise InputError(f"there is no {name!r} to set up. Name any of {', '.join(NAMES)}, or leave names out.")
    if only == "images" and not containers.has_apptainer():
        raise InputError(f"--only images: building one needs Apptainer. {containers.INSTALL_APPTAINER}.")
    builds_images = containers.has_apptainer() and only != "environments"
    device, _ = choose_device("cpu" if names else "auto", "fp32")  # Names say which device they are for.

    if builds_images:
        for name in names or [backend.lock(device) for backend in BACKENDS.values()]:
            image = containers.own_image(name)
            images.create(image, _say)
            print(image.file)
    if only == "images":
        return
    for name in names or filter(None, needed_locks(device)):
        problem = locks.python_problem(name)
        if problem and (builds_images or not names):  # The image serves, or nobody asked for this one.
            _say(f"Leaving out one environment. {problem}")
        else:
            locks.create(name, _say)
            print(locks.python_of(name).parents[1])


def _say(text: str) -> None:
    print(text, file=sys.stderr)
