"""Users' data as batches, and the analysis of which axis holds the rows."""
