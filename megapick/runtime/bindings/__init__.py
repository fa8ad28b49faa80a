"""Thin ctypes layers over the vendor libraries that torch has loaded. Nothing loads on import."""
