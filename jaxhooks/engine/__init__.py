"""Plans, dispatches and reads runs of steps, and calls the hooks."""
