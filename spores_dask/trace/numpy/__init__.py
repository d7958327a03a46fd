"""The tracers that stand for NumPy and SciPy arguments, and keep their meaning."""
