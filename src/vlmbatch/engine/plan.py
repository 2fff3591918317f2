"""Plans how much work fits at once, from the model's costs and the memory that is free."""

from dataclasses import dataclass, replace

from vlmbatch.engine.runner import Costs

_MB = 1 << 20
_FEWEST_STEP_TOKENS = 32


@dataclass(frozen=True, slots=True)
class BatchPlan:
    rows: int  # in the engine at once
    step_tokens: int  # prefilled in one step
    step_tiles: float  # encoded in one step
    cached_tokens: int
    logits_rows: int = 128  # projected onto the vocabulary at once
    waiting_bytes: int = 256 * _MB  # of pixels that are ready for the engine
    feature_bytes: int = 64 * _MB  # of recent features, for images that come again
    prefill_bytes: int = 64 * _MB  # of media's cache, for rows that will ask about them again
    decode_bytes: int | None = None  # for images that are being decoded
    whole_prompts: bool = False  # a prompt waits for the next step, rather than fill up this one

    def shrunk(self, rows: int) -> "BatchPlan":
        """Gives the plan to go on with, after `rows` rows ran out of memory together."""
        return replace(
            self,
            rows=max(1, rows // 2) if rows > 1 else self.rows,
            step_tokens=min(self.step_tokens, max(_FEWEST_STEP_TOKENS, self.step_tokens // 2)),
            step_tiles=max(1.0, self.step_tiles / 2),
            logits_rows=max(1, self.logits_rows // 2),
        )

    @property
    def is_smallest(self) -> bool:
        return self.step_tokens <= _FEWEST_STEP_TOKENS and self.step_tiles <= 1


def make_plan(costs: Costs, free: int, batch_size: int | None, cpu_cores: int | None) -> BatchPlan:
    """Shares out `free` bytes. `cpu_cores` is None on a GPU."""
    if cpu_cores is None:
        rows, tokens, tiles = 256, 4096, 32
    else:
        # One tile keeps a few cores busy. Small steps let each prefill carry the others' decoding.
        rows, tokens, tiles = 64, max(512, 64 * cpu_cores), max(1, cpu_cores // 4)
    rows = batch_size or rows
    # A step's tiles, tokens and logits come one after another, so they share their part.
    step, features = free // 5, min(free // 20, max(32 * _MB, tiles * 16 * _MB))
    return BatchPlan(
        rows=rows,
        step_tokens=max(_FEWEST_STEP_TOKENS, min(tokens, step // costs.step_token)),
        step_tiles=max(1, min(tiles, step // costs.tile)),
        cached_tokens=min(free * 2 // 5 // costs.cached_token, (rows + 16) * 8192),
        logits_rows=max(1, min(max(128, rows), step // costs.logits_row)),
        waiting_bytes=min(free // 20, 1024 * _MB),
        feature_bytes=features,
        prefill_bytes=free // 20 - features,
        # On a GPU, rows keep their pixels and the rest of this share goes to those.
        decode_bytes=free * (3 if cpu_cores else 2) // 10,
        whole_prompts=cpu_cores is None,
    )
