"""Small frozen values, the operators with their float64 references, and the process's state."""
