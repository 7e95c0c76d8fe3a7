"""Images and audio: stored as the bytes of their files, and decoded when they are read.

How to decode is part of the column's Arrow type, so it follows the values through every transform.
"""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.cache.fingerprint.origins import library_version
from oncemap.cache.storage import locate, public_url
from oncemap.cache.watch import note_listing
from oncemap.values.types import AUDIO, IMAGE, STORED_FILE, holds_media, is_media, leaves, mark_of

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2", ".avif")
AUDIO_EXTENSIONS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".au", ".caf")

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_FEW_CHANNELS = 8


class UndecodableError(ValueError):
    """The bytes of an image or of audio are damaged, or in an unknown format."""


def _marked(*parts: object) -> pa.DataType:
    return pa.struct([(":".join(str(part or "") for part in parts).rstrip(":"), pa.binary()), ("path", pa.string())])


def _library(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ImportError(
            f"Decoding this needs {name}. Install oncemap with its '{extra}' extra, or cast the column to "
            f"{extra.title()}(decode=False) to get the bytes."
        ) from None


@dataclass(frozen=True)
class Image:
    """Reads as a PIL image, turned upright and in `mode`. Without `decode`, as a dict of bytes and path."""

    mode: str | None = None
    decode: bool = True

    @property
    def pa_type(self) -> pa.DataType:
        return _marked(IMAGE, self.mode) if self.decode else STORED_FILE

    def decoded(self, data: bytes, path: str | None) -> Any:
        image = _library("PIL.Image", "image").open(io.BytesIO(data))
        image.load()
        import_module("PIL.ImageOps").exif_transpose(image, in_place=True)
        return image if self.mode in (None, image.mode) else image.convert(self.mode)

    def encoded(self, value: Any) -> bytes:
        """Without loss. It takes a PIL image, or its pixels."""
        if not is_image(type(value)):
            pixels = np.asarray(value)
            if pixels.dtype.kind in "iu" and pixels.size:
                fitting = (np.iinfo(kind) for kind in (np.uint8, np.uint16, np.int32))
                pixels = pixels.astype(
                    next((each.dtype for each in fitting if each.min <= pixels.min() <= pixels.max() <= each.max), "i8")
                )
            value = _library("PIL.Image", "image").fromarray(pixels)
        if value.mode == "P" and value.palette and (value.getextrema() or [0])[-1] >= len(value.getpalette()) // 3:
            # Pillow keeps only as many bits as the palette needs, and masks have labels beyond it.
            value, mode = value.copy(), value.palette.mode
            value.putpalette(bytes(value.getpalette(mode)).ljust(256 * len(mode), b"\0"), mode)
        options = {"format": "PNG", "compress_level": 1} if value.mode in _PNG_MODES else {"format": "TIFF"}
        value.save(stream := io.BytesIO(), **options)
        return stream.getvalue()


@dataclass(frozen=True)
class Audio:
    """Reads as a dict of array, sampling_rate and path. Without `decode`, as one of bytes and path.

    The array is float32, and the mean of the channels; with `num_channels=2`, it has a row for each.
    """

    sampling_rate: int | None = None
    decode: bool = True
    num_channels: int | None = None

    @property
    def pa_type(self) -> pa.DataType:
        return _marked(AUDIO, int(self.sampling_rate or 0), self.num_channels) if self.decode else STORED_FILE

    def decoded(self, data: bytes, path: str | None) -> Any:
        frames, rate = _library("soundfile", "audio").read(io.BytesIO(data), dtype="float32", always_2d=True)
        channels = self.num_channels or 1
        array = frames.mean(axis=1) if channels == 1 else np.broadcast_to(frames.T, (channels, len(frames))).copy()
        if self.sampling_rate not in (None, rate):
            array = _library("scipy.signal", "audio").resample_poly(array, self.sampling_rate, rate, axis=-1)
        return {"path": path, "array": array, "sampling_rate": self.sampling_rate or rate}

    def encoded(self, value: Any) -> bytes:
        """It takes a dict of array and sampling_rate."""
        samples, stream = np.asarray(value["array"], np.float32), io.BytesIO()
        # soundfile has a row for each frame, and most other libraries one for each channel.
        samples = samples if samples.ndim == 2 and len(samples) > max(samples.shape[1], _FEW_CHANNELS) else samples.T
        # Unlike WAV, AU has no time of writing in its header.
        _library("soundfile", "audio").write(stream, samples, value["sampling_rate"], "FLOAT", format="AU")
        return stream.getvalue()


@dataclass(frozen=True)
class Encoded:
    """A file that is to be stored as it is, and to be read as `feature`."""

    feature: Image | Audio
    data: bytes | None
    path: str | None


def is_image(kind: type) -> bool:
    return any(base.__module__ == "PIL.Image" and base.__name__ == "Image" for base in kind.__mro__)


@lru_cache(maxsize=64)
def media_feature(kind: pa.DataType) -> Image | Audio:
    first, second, *_ = [*mark_of(kind).split(":")[2:], "", ""]
    if mark_of(kind).startswith(IMAGE):
        return Image(first or None)
    return Audio(int(first or 0) or None, True, int(second or 0) or None)


def content_of(data: bytes | None, path: str | None) -> bytes:
    """A value may name its file, and not hold it."""
    if data is not None:
        return data
    storage, url = locate(path or "")
    # A relative path is another file for a program in another folder.
    note_listing(url if "://" in (path or "") else path or url, is_file=not storage.is_remote)
    if not path or (data := storage.read(url)) is None:
        raise UndecodableError(f"There is no file {public_url(url)}.")
    return data


def decode(feature: Image | Audio, data: bytes | None, path: str | None) -> Any:
    data = content_of(data, path)
    try:
        return feature.decoded(data, path)
    except ImportError:
        raise
    except Exception as error:
        shown = f"{error}".partition(" <_io.BytesIO")[0]
        what = public_url(path) if path else f"{len(data):,} bytes"
        raise UndecodableError(f"Cannot decode {what} as {type(feature).__name__.lower()}: {shown}") from None


def decoder_versions(kinds: Iterable[pa.DataType]) -> list[str]:
    """Another version of a decoder may give other pixels or samples."""
    marks = {
        mark_of(leaf).split(":")[1] for kind in filter(holds_media, kinds) for leaf in leaves(kind) if is_media(leaf)
    }
    libraries = ["PIL"] * ("image" in marks) + ["soundfile", "scipy"] * ("audio" in marks)
    return [f"{name} {library_version(name)}" for name in libraries]
