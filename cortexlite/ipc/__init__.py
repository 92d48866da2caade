"""All that the server and a worker share. Each message between them is one line of JSON."""
