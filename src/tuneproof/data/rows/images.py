"""The images that rows refer to: checked, named by their content, and copied."""

import base64
import hashlib
import io
import re
import warnings
from pathlib import Path
from typing import Any

from tuneproof.data.formats import limits
from tuneproof.data.rows.cells import BadRow
from tuneproof.storage import digest

SUFFIXES = {"PNG": "png", "JPEG": "jpg", "WEBP": "webp", "GIF": "gif", "BMP": "bmp", "TIFF": "tif"}
URL = re.compile(r"[A-Za-z][\w+.-]+://")


class Images:
    def __init__(self, folder: Path | None, decodes: bool = True) -> None:
        """Paths are relative to `folder`. Without one, as for data from the hub, no file is opened."""
        self._folder, self._decodes = folder, decodes
        self._names: dict[str, str] = {}
        self._files: dict[str, str] = {}
        self.copy_to: Path | None = None

    def content(self) -> str:
        """Digest of the files that were named so far, without their paths."""
        return digest(list(self._files.values()))

    def name(self, value: Any) -> str:
        """Of a path, a data: URI, bytes, or a table that holds one of them."""
        if isinstance(value, dict):
            value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), None)
        if isinstance(value, bytes):
            data, called = value, "the image"
        elif not isinstance(value, str) or not (value := value.strip()):
            raise BadRow("not an image. Give a path, a data: URI, or a table with `bytes` or `path`.")
        elif value.startswith("data:"):
            data, called = _decoded(value), "the image"
        elif value in self._files and not (self.copy_to and not (self.copy_to / self._known(value)).exists()):
            return self._known(value)
        else:
            data, called = self._read(value), f"the image {value[:200]!r}"
        content = hashlib.sha256(data).hexdigest()
        is_file = isinstance(value, str) and not value.startswith("data:")
        if is_file and self._files.setdefault(value, content) != content:
            raise BadRow(f"{called} changed after this run was planned. Run the same command again.")
        if content not in self._names:
            self._names[content] = f"{content}.{_suffix(data, called, self._decodes)}"
        if self.copy_to:
            (self.copy_to / self._names[content]).write_bytes(data)
        return self._names[content]

    def _known(self, path: str) -> str:
        return self._names[self._files[path]]

    def _read(self, name: str) -> bytes:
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


def _decoded(uri: str) -> bytes:
    try:
        return base64.b64decode("".join(uri.partition(";base64,")[2].split()), validate=True)
    except ValueError:
        raise BadRow("an image's data: URI is not valid base64. Encode it again.") from None


def _suffix(data: bytes, called: str, decodes: bool) -> str:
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
    """A row without the images, or other binary data, that it holds."""
    if isinstance(value, dict):
        return {key: without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_bytes(item) for item in value]
    is_binary = isinstance(value, bytes) or (isinstance(value, str) and re.match(r"\s*data:[\w/+.-]*;base64,", value))
    return None if is_binary else value
