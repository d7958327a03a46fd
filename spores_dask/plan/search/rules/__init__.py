"""`equalities` has the rules that egglog applies, and `rewrites` those of whole nodes."""
