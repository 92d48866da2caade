"""From a name to files on disk.

catalog_loader.py reads the names and their settings, and inventory/ finds the files that are here.
resolve.py joins the two, and install/ fetches what it finds missing. library.py is the way in.
"""
