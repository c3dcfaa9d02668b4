"""The saved queue, and the worker process that runs it."""
