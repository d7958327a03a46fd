"""The intermediate form: its operators, its functions, and where its values are zero. It knows no Dask."""
