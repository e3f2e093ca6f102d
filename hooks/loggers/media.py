"""Converting logged text, pictures and arrays to the forms that loggers show."""

import io

import numpy as np

from rlcore.core.hook import Media


def shown(value: Media) -> str | np.ndarray:
    """Convert a picture or figure to uint8 (height, width, 3 or 4). Other values stay as is."""
    if isinstance(value, str):
        return value
    if not isinstance(value, np.ndarray):
        from PIL import Image

        value.savefig(file := io.BytesIO(), format="png")
        return np.array(Image.open(file).convert("RGB"))
    picture = value[..., None] if value.ndim == 2 and value.dtype == np.uint8 else value
    if picture.ndim != 3 or not picture.size:
        return value
    if picture.shape[2] not in (1, 3, 4):
        picture = np.moveaxis(picture, 0, 2)  # As torch lays one out.
    if picture.dtype.kind == "f" and np.all((picture >= 0) & (picture <= 1)):
        picture = (picture * 255).round().astype(np.uint8)
    if picture.dtype != np.uint8 or picture.shape[2] not in (1, 3, 4):
        return value
    return picture.repeat(3 if picture.shape[2] == 1 else 1, axis=2)


def is_picture(array: np.ndarray) -> bool:
    """Say whether an array that `shown` returned is a picture."""
    return array.dtype == np.uint8 and array.shape[2:] in ((3,), (4,)) and array.size > 0


def histogram(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The counts and the edges for an array's finite numbers."""
    numbers = array[np.isfinite(array)].astype(float)
    low, high = (numbers.min(), numbers.max()) if numbers.size else (0.0, 0.0)
    margin = 0.0 if high - low > 1e-9 * abs(high) else max(0.5, 1e-6 * abs(high))
    return np.histogram(numbers, 32, (low - margin, high + margin))
