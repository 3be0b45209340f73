"""ICC colour profiles."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}  # by bytes 16 to 19 of a profile


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An RGB image in sRGB. A profile for another kind of image is ignored, as viewers do."""
    mode = "RGB" if image.mode == "P" else image.mode.removesuffix("A")  # without alpha
    fits = profile and mode in _MODES.values() and _MODES.get(profile[16:20], mode) == mode
    if fits and (transform := _transform(profile, mode)):
        return transform.apply(image.convert(mode))
    return image.convert("RGB")


@functools.lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB's own profile, which would change the colours only by rounding."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError as error:
        raise ValueError(f"its ICC profile is damaged ({error})") from error
    lattice = np.indices((16, 16, 16), np.uint8).T.reshape(16, -1, 3) * np.uint8(17)
    probe = Image.fromarray(lattice).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
