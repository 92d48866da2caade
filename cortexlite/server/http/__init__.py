"""The HTTP plumbing under every route: access checks, request bodies, replies and streams."""
