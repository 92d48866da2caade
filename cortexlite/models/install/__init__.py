"""Downloads and converts what is missing."""
