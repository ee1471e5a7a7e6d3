"""Puts the parts together, for the commands and for the addons."""
