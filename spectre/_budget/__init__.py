"""Spending rules: what an attempt reserves, what it has used, and what that costs."""
