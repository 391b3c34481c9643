"""`b.vmap`: a function is built once for one row, and its nodes are then rewritten for all rows."""
