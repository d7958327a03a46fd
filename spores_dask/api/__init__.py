"""The public functions, and `rewriting`, which takes a graph through lift, plan, lower and bind."""
