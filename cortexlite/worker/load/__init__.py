"""Loads a model, in three stages.

measure.py sizes it by a dry run, and fit.py chooses its context, slots and devices. That `Profile`
goes to the server, which makes room and sends it back. Then open.py loads the weights.
"""
