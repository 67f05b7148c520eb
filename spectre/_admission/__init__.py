"""From a caller's prompt and options to a Run that has its reservation and its task."""
