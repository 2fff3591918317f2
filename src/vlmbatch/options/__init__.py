"""Every option, declared once. Nothing here imports Arrow or numpy, so that help is shown at once."""

from vlmbatch.options.run import (  # noqa: F401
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
