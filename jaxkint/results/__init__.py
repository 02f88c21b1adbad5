"""Estimates, their flags, and the replicates that make their error bars."""
