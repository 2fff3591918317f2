"""Qwen2.5-VL: Qwen2-VL with windows in its tower, and with a video's positions in step with the clock."""

from vlmbatch.media.decoded import Clip
from vlmbatch.models.families.qwen2_vl import Qwen2Vl


class Qwen25Vl(Qwen2Vl):
    title, model_types, video = "Qwen2.5-VL", ("qwen2_5_vl",), "timed"
    has_windows = True

    def interval(self, clip: Clip) -> float:
        vision, seconds = self.config.vision_config, (clip.end - clip.start) / len(clip.frames)
        return float(vision.tokens_per_second * vision.temporal_patch_size * seconds)
