"""What a guard serves over HTTP about itself: the console for people, the health routes for machines."""

from npamp_guard.console.app import start_console
from npamp_guard.console.health import start_health
from npamp_guard.console.server import Running

__all__ = ["Running", "start_console", "start_health"]
