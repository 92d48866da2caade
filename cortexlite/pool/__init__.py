"""Which models are resident in memory, and the async handle on each one's worker process."""
