"""Removes models, and finds what is damaged or left over."""
