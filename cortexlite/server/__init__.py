"""The HTTP server.

A request passes `http/gate.py`, is matched by `app.py` to a handler in `routes/`, and reaches a
model through `http/relay.py`. `lifecycle.py` starts and stops the server, and `service.py` holds
what the routes share. To add a route, see `routes/__init__.py`.
"""
