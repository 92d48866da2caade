"""Which models are on this machine. Nothing here changes a file."""
