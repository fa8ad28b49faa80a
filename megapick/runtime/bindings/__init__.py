"""Thin ctypes layers over the vendor libraries that torch has loaded. Nothing loads on import.

No package serves in their place. CuPy 14 has neither cuDNN nor cuBLASLt. cudnn-frontend has no
getter for numerical notes; 1.18 cannot report a plan's engine and knobs, and 1.35 can load a second
cuDNN beside torch's. nvmath-python cannot make even a descriptor without a driver, so nothing could
be tested without a GPU.
"""
