"""What workers run. Nothing here imports the planner, egglog or HiGHS."""
