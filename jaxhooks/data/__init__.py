"""From the user's `batches` to blocks on the devices."""
