"""What people touch: one module a command."""
