"""Every rewrite: `equalities` are the rules that egglog saturates, and `rewrites` those of whole nodes."""
