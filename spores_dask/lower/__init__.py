"""Step 3: from a schedule to jobs and their kernels."""
