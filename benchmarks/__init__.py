"""Measurements of jaxkint beside its rivals. ``docs/benchmarks.md`` lists the commands."""
