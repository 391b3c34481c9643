"""The Builder, its `op`, and the `with` blocks of conditionals and loops."""
