"""Choosing each layer's precision, under a limit on the error of the outputs."""
