"""The tensor, and what every function on it needs."""
