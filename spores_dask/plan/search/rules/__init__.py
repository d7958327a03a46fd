"""Every rewrite: `equalities` are the rules that egglog saturates. `rewrites` lists those of whole nodes, and
`backgrounds` has the one that comes before multiplying out."""
