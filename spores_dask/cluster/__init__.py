"""Where work runs: connections, timing, and keeping inputs on their workers."""
