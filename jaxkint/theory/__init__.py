"""The theorem at work: its terms, its bounds, bandwidth choice and replicated studies."""
