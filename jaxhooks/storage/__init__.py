"""The workdir: checkpoints, summaries and the record of each start."""
