"""What users call to train and evaluate."""
