"""What is known of earlier releases' stored data, so that all of it still opens.

`store` is for the profile store and plans, `pickles` for names that have moved, and
`optimized_models` for what `torch.save` wrote of one. `tests/promises/test_released.py` opens each
release's own files. A stored winner whose algorithm or whose checks have changed needs no
migration: `selection/winner.py` verifies it anew.
"""
