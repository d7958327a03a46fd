"""Iterative methods, each written once, and what runs their steps. `minimize` and the models are built of them."""
