"""The handles that users hold, and the Engine that they are handles on."""
