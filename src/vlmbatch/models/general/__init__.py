"""The general path: any model that mlx-vlm loads, through its own code, one sequence at a time."""
