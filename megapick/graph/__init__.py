"""Tuning a whole model: capture, simplify, fuse, plan, build, run."""
