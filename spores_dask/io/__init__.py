"""Brings data in: arrays in memory, and files."""
