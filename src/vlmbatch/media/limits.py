"""The most that one row may ask for. docs/media.md lists them."""

from vlmbatch.errors import RowError

PIXELS = 300_000_000
SIDE = 1_000_000
IMAGE_BYTES = 2**30
RECORDING_BYTES = 20 * 2**30  # of a video or sound that is downloaded
FRAMES = 256  # taken from one stretch by `fps`
SEGMENTS = 1_000_000
ANIMATION_PIXELS = 20 * 10**9  # over all frames: an animation cannot be sought in
AUDIO_SAMPLES = 200_000_000

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 15.0
DOWNLOAD_SECONDS = 60.0  # and one more for each SLOWEST_RATE bytes that have come
SLOWEST_RATE = 50_000
ATTEMPTS = 4
BACKOFF_SECONDS = 0.5
RETRY_AFTER_SECONDS = 120.0
REDIRECTS = 10


def check_pixels(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise RowError("decode", f"it has no pixels ({width}x{height})")
    if width * height > PIXELS or max(width, height) > SIDE:
        raise RowError(
            "too_large", f"{width}x{height} is over the limit of {PIXELS:,} pixels, or {SIDE:,} on a side"
        )


def check_bytes(size: int, limit: int) -> None:
    if size > limit:
        raise RowError("too_large", f"it is over the limit of {limit:,} bytes")


def check_whole(size: int, declared: int) -> None:
    if size < declared:
        raise RowError("decode", f"it is cut short: {size:,} bytes of at least {declared:,}")
