"""Runs a solver that is written for NumPy on a cluster's workers.

`arrays` has the solver's vectors, and `steps` its compiled products with the data. Both only record their work, as
thunks. When the client needs a number, the `recorder` has `fusion` turn the thunks into one graph of ordinary tasks.
"""
