"""Step 3: from a choice of forms to jobs: stages, groups of them, cuts of those into tasks, and kernels."""
