"""The ways in: each reads one kind of sampler output."""
