"""Reading and checking what users pass."""
