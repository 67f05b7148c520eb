"""What `spectre.aio` and `spectre.sync` share: the way to a Runtime in another thread."""
