"""Policies as text. Append sections to them as a test needs."""

import yaml

_HEAD = '---\nward: "1.0"\n---\n\n## Capabilities\n\ndefault: allow\n\n'


def effects(**section):
    """A policy that has only this X-Effects section to say."""
    return f"{_HEAD}## X-Effects\n\n```yaml\n{yaml.safe_dump(section)}```\n\n"


ALLOW_ALL = effects(destructive="allow", unlabeled="destructive")
DEFAULT = effects(destructive="deny")
READ_ONLY = effects(idempotent_write="deny", non_idempotent_write="deny", destructive="deny")
