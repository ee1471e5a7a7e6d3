"""What runs inside the sandbox before the app does. It imports only the standard library, to start fast."""
