"""What users call once a model is trained."""
