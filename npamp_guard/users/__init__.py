"""Verify the tokens that say whom a call is for. Loaded only when the configuration names an issuer."""
