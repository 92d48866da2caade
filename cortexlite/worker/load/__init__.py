"""Measures a model, fits it to the machine, and loads it."""
