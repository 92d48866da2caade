"""Generated tokens to text: UTF-8, parsing as it streams, and stop strings."""
