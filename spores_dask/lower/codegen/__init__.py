"""Writes a kernel as LLVM's text, which a worker compiles for its own processor."""
