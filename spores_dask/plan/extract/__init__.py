"""Chooses the cheapest way to compute the outputs, and writes it as stages."""
