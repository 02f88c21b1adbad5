"""The ways to weight a sample."""
