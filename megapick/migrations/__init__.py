"""All that is kept only so that what a release stored still opens.

`store` is for the profile store and plans, `pickles` for names that have moved, and
`optimized_models` for what `torch.save` wrote of one. `tests/promises/test_released.py` opens each
release's own files.
"""
