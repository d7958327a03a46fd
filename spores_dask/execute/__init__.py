"""Step 4: runs compiled programs, once or in a loop."""
