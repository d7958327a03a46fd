"""Step 3: from a choice of forms to jobs: stages, groups of them, shardings of those into tasks, and kernels."""
