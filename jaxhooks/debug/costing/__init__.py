"""Says which lines of a step take its time and its memory, from its compiled program."""
