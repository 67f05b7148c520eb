"""JSON Schemas and Python types: describing one by the other, and checking values against them."""
