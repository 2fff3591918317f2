"""Qwen3-VL: a video's times are written out, and the axes of the positions take turns along a head."""

from collections.abc import Sequence

import numpy as np

from vlmbatch.engine.requests import Visual
from vlmbatch.media.decoded import Clip
from vlmbatch.models.families.qwen2_vl import Qwen2Vl
from vlmbatch.models.rotary import Rotary


class Qwen3Vl(Qwen2Vl):
    title, model_types, video = "Qwen3-VL", ("qwen3_vl",), "timed"

    def in_time(self, visuals: Sequence[Visual], times: Sequence[float], clip: Clip) -> str:
        return "".join(f"<{time:.1f} seconds>{self.video_markup(visuals[0].tokens)}" for time in times)

    def rotary(self, dim: int) -> Rotary:
        axes, sections = np.zeros(dim // 2, int), self.rope.get("mrope_section", (24, 20, 20))
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return Rotary.of(dim, self.rope, axes)
