"""Providers, their models and their keys."""
