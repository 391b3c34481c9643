"""The driver of passes, and the rewrites that passes are made of. A pass leaves the original graph as it was."""
