"""Reusable jobs. A job is a Run whose id comes from its fingerprint."""
