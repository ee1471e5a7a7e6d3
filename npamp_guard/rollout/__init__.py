"""From an audit log to a policy, and from a policy back to the log. See docs/rollout.md."""
