"""The one error type, and how bad input and other people's crashes become one."""
