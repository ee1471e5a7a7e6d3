"""The guard link: what two guards say beside the standard frames. docs/guard-link.md specifies it."""
