"""The only package that imports mlx-vlm: loading, model families and their forward passes."""
