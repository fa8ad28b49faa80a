"""Deciding how a graph runs: layouts, merges and algorithms, by rule or by timing."""
