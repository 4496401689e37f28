"""Number formats and their limits."""
