"""`grad`, `value_and_grad` and `minimize`."""
