"""A job's folder: paths, file systems, the lock and versioned documents."""
