"""Finding copies: thumbnails propose pairs, and the aligned pixels decide. Only this package needs OpenCV."""

from vlmbatch.errors import VlmbatchError, describe

try:
    import cv2  # noqa: F401
except ImportError as error:
    advice = "on Debian or Ubuntu, run `apt install libgl1 libglib2.0-0`"
    raise VlmbatchError(
        f"duplicates needs OpenCV, which cannot be loaded ({describe(error)}); {advice}."
    ) from error
