"""Derivatives: each op's rule, the sweeps over recorded steps, and the ways to ask for them."""
