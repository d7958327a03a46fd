"""Iterative methods, and `minimize`."""
