"""The built-in adapters, and the HTTP half that other dialects can build on."""
