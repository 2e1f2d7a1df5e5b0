"""What a hook implements, and what it receives."""
