"""Checks the images that rows refer to, names them by their content, copies them, and puts them into turns."""

import base64
import hashlib
import io
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.data.cells import BadRow
from tuneproof.data.example import Message
from tuneproof.data.formats import limits
from tuneproof.storage import digest

SUFFIXES = {"PNG": "png", "JPEG": "jpg", "WEBP": "webp", "GIF": "gif", "BMP": "bmp", "TIFF": "tif"}
URL = re.compile(r"[A-Za-z][\w+.-]+://")
PLACEHOLDER = "<image>"


class Images:
    """Reads the images of one source, with paths relative to `folder`. Without a folder, no file is opened."""

    def __init__(self, folder: Path | None, decodes: bool = True) -> None:
        self._folder, self._decodes = folder, decodes
        self._name_by_digest: dict[str, str] = {}
        self._digest_by_path: dict[str, str] = {}
        self.copy_to: Path | None = None

    def content(self) -> str:
        """Return the digest of the files that were named so far, without their paths."""
        return digest(list(self._digest_by_path.values()))

    def name(self, value: Any) -> str:
        """Check an image and return its name. `value` is a path, a data: URI, bytes, or a table with one of them."""
        if isinstance(value, dict):
            value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), None)
        if isinstance(value, str):
            value = value.strip() or None
        if not isinstance(value, bytes | str):
            raise BadRow("not an image. Give a path, a data: URI, or a table with `bytes` or `path`.")
        path = value if isinstance(value, str) and not value.startswith("data:") else None
        if path and path in self._digest_by_path:
            name = self._name_by_digest[self._digest_by_path[path]]
            if not self.copy_to or (self.copy_to / name).exists():
                return name
        data = value if isinstance(value, bytes) else self._read(value)
        content = hashlib.sha256(data).hexdigest()
        called = f"the image {path[:200]!r}" if path else "the image"
        if path and self._digest_by_path.setdefault(path, content) != content:
            raise BadRow(f"{called} changed after this run was planned. Run the same command again.")
        if content not in self._name_by_digest:
            self._name_by_digest[content] = f"{content}.{_suffix(data, called, self._decodes)}"
        if self.copy_to:
            (self.copy_to / self._name_by_digest[content]).write_bytes(data)
        return self._name_by_digest[content]

    def _read(self, name: str) -> bytes:
        if name.startswith("data:"):
            try:
                return base64.b64decode("".join(name.partition(";base64,")[2].split()), validate=True)
            except ValueError:
                raise BadRow("an image's data: URI is not valid base64. Encode it again.") from None
        if URL.match(name):
            raise BadRow("an image is a URL, and those are never fetched. Download it, and give its path.")
        if self._folder is None:
            raise BadRow("an image is a path, not part of the dataset. Download the dataset, and name its folder.")
        path = self._folder / name.replace("\\", "/")
        try:
            if not path.is_file():
                raise BadRow(f"there is no image {str(path)[:300]}. Paths are relative to the data file.")
            if path.stat().st_size > limits.IMAGE_BYTES:
                raise BadRow(f"the image {name!r} is larger than {limits.IMAGE_BYTES // 2**20} MiB. Scale it down.")
            return path.read_bytes()
        except OSError as error:
            raise BadRow(f"cannot read the image {name[:60]!r} ({error.strerror}). Check the path.") from None


class RowImages(NamedTuple):
    images: Images
    waiting: list[str]
    """The names of the images in one row's image column that no turn has taken yet."""

    def take(self) -> str:
        if not self.waiting:
            raise BadRow("it has more places for images than images. Add them, or name their column with `images`.")
        return self.waiting.pop(0)

    def place(self, turns: list[Message]) -> list[Message]:
        """Return the turns with an image wherever `<image>` stands, and those left over in the first user turn."""
        turns = list(turns)
        questions = [index for index, turn in enumerate(turns) if turn.role == "user"]
        for index in questions:
            turn = turns[index]
            if PLACEHOLDER in turn.content:
                images = [self.take() for _ in range(turn.content.count(PLACEHOLDER) - len(turn.images))]
                text = turn.content.replace(PLACEHOLDER, "").strip()
                turns[index] = turn.replace(content=text, images=(*turn.images, *images))
        if questions:
            shown = {image for turn in turns for image in turn.images}
            left = [image for image in self.waiting if image not in shown]
            first = turns[questions[0]]
            turns[questions[0]] = first.replace(images=(*first.images, *left))
        return turns


def _suffix(data: bytes, called: str, decodes: bool) -> str:
    """Check the image and return its format's suffix. Unless this `decodes` it, only its header is checked."""
    from PIL import Image

    too_large = BadRow(f"{called} has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=list(SUFFIXES)) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            if decodes:
                image.load()
            return SUFFIXES.get(str(image.format), "jpg")  # Cameras' JPEGs may open as MPO.
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadRow(f"{called} is damaged, or is none of {', '.join(SUFFIXES)}. Save it again as PNG.") from None


def without_bytes(value: Any) -> Any:
    """Return a row without the images, or other binary data, that it holds."""
    if isinstance(value, dict):
        return {key: without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_bytes(item) for item in value]
    is_binary = isinstance(value, bytes) or (isinstance(value, str) and re.match(r"\s*data:[\w/+.-]*;base64,", value))
    return None if is_binary else value
