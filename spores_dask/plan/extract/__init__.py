"""Chooses the cheapest way to compute the outputs: a form, a storage and a method for each value."""
