"""Whole models: importing, exporting, saving and transforming them."""
