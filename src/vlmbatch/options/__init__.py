"""Every option, declared once. Nothing here imports Arrow or numpy, so that help is shown at once."""

from vlmbatch.options.run import (
    Detail,
    Device,
    Dtype,
    FetchOptions,
    InputOptions,
    MediaOptions,
    ModelOptions,
    OutputOptions,
    RunOptions,
    VideoOptions,
)

__all__ = [
    "Detail",
    "Device",
    "Dtype",
    "FetchOptions",
    "InputOptions",
    "MediaOptions",
    "ModelOptions",
    "OutputOptions",
    "RunOptions",
    "VideoOptions",
]
