"""Runs an exported classifier. Needs no PyTorch."""
