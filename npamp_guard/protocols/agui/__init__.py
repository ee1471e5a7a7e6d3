"""AG-UI, between an agent and a user interface."""
