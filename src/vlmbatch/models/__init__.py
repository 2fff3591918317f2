"""The only package that imports mlx-vlm: loading, model families and their forward passes."""

import os

# MLX reads each of these once. On CUDA, it would fail for good after some hundred new shapes.
_MLX_SETTINGS = {
    "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",
    "MLX_CUDA_SDPA_CACHE_SIZE": "2048",
    "MLX_CUDA_GRAPH_CACHE_SIZE": "2000",
    "MLX_CUDA_CONV_CACHE_SIZE": "1024",
    "MLX_ENABLE_TF32": "0",  # or float32 products keep only ten bits of each factor
}
for _name, _value in _MLX_SETTINGS.items():
    os.environ.setdefault(_name, _value)
