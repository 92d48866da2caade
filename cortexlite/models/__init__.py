"""From a name to files on disk: the catalog, what is installed, and how to install more."""
