"""A checkpoint under transformers alone: its own processor and model, one row at a time."""

import json

import numpy as np
import torch
import transformers
from transformers.video_utils import VideoMetadata

from vlmbatch.media.decoded import Clip, Picture, Sound

_PROCESSORS = {
    "idefics3": "Idefics3",
    "smolvlm": "SmolVLM",
    "qwen2_vl": "Qwen2VL",
    "qwen2_5_vl": "Qwen2_5_VL",
    "qwen3_vl": "Qwen3VL",
    "qwen3_5": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VL",
    "qwen3_5_moe": "Qwen3VL",
    "gemma4": "Gemma4",
    "gemma3": "Gemma3",
    "paligemma": "PaliGemma",
    "llava": "Llava",
    "llava_next": "LlavaNext",
}
_KINDS = {Picture: "image", Clip: "video", Sound: "audio"}


class Reference:
    def __init__(self, folder):
        self.model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report
        torch.set_num_threads(1 if self.model.num_parameters() < 10**7 else 2)  # more would only spin
        self._type = self.model.config.model_type
        # Not AutoProcessor, which mlx-vlm points at processors of its own.
        kind = getattr(transformers, f"{_PROCESSORS[self._type]}Processor")
        lenient = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
        kind = type(kind.__name__, (kind,), lenient)
        images = "Gemma4ImageProcessor"
        if self._type != "gemma4":
            images = _read(folder / "preprocessor_config.json")["image_processor_type"].removesuffix("Fast")
        parts = [
            getattr(transformers, f"{images}Pil").from_pretrained(folder),
            transformers.AutoTokenizer.from_pretrained(folder),
        ]
        self._takes_video = "video_processor" in kind.get_attributes()
        parts += [_Frames(parts[0], self._type, folder)] if self._takes_video else []
        if self._type == "gemma4":
            parts.insert(0, transformers.Gemma4AudioFeatureExtractor())
        self.processor = kind.from_args_and_dict(parts, kind.get_processor_dict(folder)[0])

    def inputs(self, message, system=None, answer=""):
        if not self._takes_video:
            message = [one for part in message for one in (part.frames if isinstance(part, Clip) else [part])]
        images = [part.image for part in message if isinstance(part, Picture)]
        media = {"images": [images]} if images else {}
        if clips := [part for part in message if isinstance(part, Clip)]:
            media["videos"] = [[frame.image for frame in clip.frames] for clip in clips]
            self.processor.video_processor.clips = clips
        if sounds := [part.samples for part in message if isinstance(part, Sound)]:
            media["audio"] = sounds
        if self._type == "paligemma":
            return self._prefix_and_suffix(message, media, answer)
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": _KINDS[type(part)]}
            for part in message
        ]
        # JoyCaption's template takes strings and writes one placeholder. Gemma 4's takes one for the system.
        is_joycaption = self._type == "llava" and self.processor.image_token != "<image>"
        if is_joycaption:
            content = "".join(part for part in message if isinstance(part, str))
        instruction = (
            system if is_joycaption or self._type == "gemma4" else [{"type": "text", "text": system}]
        )
        turns = [{"role": "system", "content": instruction}] if system else []
        text = self.processor.apply_chat_template(
            [*turns, {"role": "user", "content": content}], add_generation_prompt=True, enable_thinking=False
        )
        if is_joycaption:
            text = text.replace(self.processor.image_token, self.processor.image_token * len(images))
        text += (" " if answer and not text.endswith("\n") else "") + answer
        bare = not text.startswith(self.processor.tokenizer.bos_token or "\0")
        return dict(self.processor(text=[text], add_special_tokens=bare, return_tensors="pt", **media))

    def run(self, inputs, following=(), **more):
        """The model's output for a prompt and the tokens that follow it."""
        inputs = self._extended(inputs, following)
        with torch.no_grad():
            return self.model(**inputs, use_cache=False, **more)

    def logits(self, inputs, following):
        """After the prompt, and after each token that follows it."""
        return self.run(inputs, following, logits_to_keep=len(following) + 1).logits[0].numpy()

    def _prefix_and_suffix(self, message, media, answer):
        text = "".join(part for part in message if isinstance(part, str))
        tokenizer = self.processor.tokenizer
        if media:
            marks = "<image>" * len(media["images"][0])
            inputs = dict(self.processor(text=[marks + text], return_tensors="pt", **media))
            del inputs["labels"]
        else:
            inputs = dict(tokenizer([f"<bos>{text}\n"], return_token_type_ids=True, return_tensors="pt"))
        return self._extended(inputs, tokenizer.encode(answer, add_special_tokens=False))

    def _extended(self, inputs, tokens):
        count = len(tokens)
        more = {
            "input_ids": list(tokens),
            "attention_mask": [1] * count,
            "mm_token_type_ids": [0] * count,
            "token_type_ids": [int(self._type == "paligemma")] * count,
        }
        return inputs | {
            name: torch.cat([inputs[name], torch.tensor([values], dtype=torch.long)], dim=1)
            for name, values in more.items()
            if name in inputs
        }


class _Frames:
    """Stands in for the video processors, which need torchvision. The image processor takes each frame."""

    merge_size = temporal_patch_size = 2
    num_frames = fps = None

    def __init__(self, images, model_type, folder):
        self._images, self._type, self.clips = images, model_type, []
        if model_type == "smolvlm":
            self._size = _read(folder / "preprocessor_config.json")["video_sampling"]["video_size"]
        elif model_type == "gemma4":
            self._tokens = _read(folder / "processor_config.json")["video_processor"]["max_soft_tokens"]
        else:
            self._size = _read(folder / "video_preprocessor_config.json")["size"]

    def __call__(self, *_, **__):
        metadata = [
            VideoMetadata(
                total_num_frames=round((clip.end - clip.start) * 1000),
                fps=1000,
                duration=clip.end - clip.start,
                frames_indices=[round((time - clip.start) * 1000) for time in clip.times],
            )
            for clip in self.clips
        ]
        videos = [[frame.image for frame in clip.frames] for clip in self.clips]
        if self._type == "smolvlm":
            stills = self._images(videos, do_image_splitting=False, size=self._size)
            pixels = {"pixel_values": stills["pixel_values"]}
        elif self._type == "gemma4":
            stills = [self._images(frames, max_soft_tokens=self._tokens) for frames in videos]
            pixels = {
                "pixel_values_videos": np.concatenate([one["pixel_values"] for one in stills]),
                "video_position_ids": np.concatenate([one["image_position_ids"] for one in stills]),
                "num_soft_tokens_per_video": [one["num_soft_tokens_per_image"][0] for one in stills],
                "num_frames_per_video": [len(frames) for frames in videos],
            }
        else:
            patches, grids = zip(*map(self._paired, videos), strict=True)
            pixels = {"pixel_values_videos": np.concatenate(patches), "video_grid_thw": np.array(grids)}
        return pixels | {"video_metadata": metadata}

    def _paired(self, frames):
        frames = frames + frames[-1:] * (len(frames) % 2)
        share = len(frames) if self._type.startswith("qwen3") else 1  # its limits are for the whole video
        stills = self._images(frames, size={name: pixels // share for name, pixels in self._size.items()})
        values = np.reshape(stills["pixel_values"], (len(frames), -1, 3, 2, self._images.patch_size**2))
        pairs = np.stack([values[0::2, :, :, 0], values[1::2, :, :, 0]], axis=3)
        return pairs.reshape(-1, pairs[0, 0].size), [len(pairs), *stills["image_grid_thw"][0][1:]]


def _read(file):
    return json.loads(file.read_text())
