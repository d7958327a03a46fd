"""Reads Dask graphs into the intermediate form. The only package that knows the shape of their layers."""
