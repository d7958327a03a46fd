"""Step 2: from a program to the cheapest ways to compute it. `search` finds forms, and `extract` picks."""
