"""The debugger in a browser."""
