"""One provider call on the wire. Nothing here knows of a store."""
