"""Bandwidths: rules of thumb, local bandwidths and selection."""
