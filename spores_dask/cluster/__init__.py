"""Where work runs: starting clusters, connecting to them, timing, and keeping inputs on their workers."""
