"""Fetch and decode images, video and audio."""

from vlmbatch.media.decoded import Clip, Picture, Sound
from vlmbatch.media.loader import MediaLoader, is_remote

__all__ = ["Clip", "MediaLoader", "Picture", "Sound", "is_remote"]
