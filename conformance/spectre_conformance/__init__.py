"""The suite that adapter repositories run."""
