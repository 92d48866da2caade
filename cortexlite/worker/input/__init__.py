"""Messages, templates, images and infill, to prompt tokens."""
