"""Training: a dataset and a recipe in, a run folder out."""
