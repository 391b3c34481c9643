"""Low-rank adapters: finding the products by a weight, naming them, adapting or merging them, and peft's files."""
