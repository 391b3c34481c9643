"""NumPy's own functions on values, through `__array_ufunc__` and `__array_function__`."""
