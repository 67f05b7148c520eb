"""The parts of which a Runtime has one each. Every part owns its state, and names what it uses."""
