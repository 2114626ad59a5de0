"""Moved to stoker.supervisor.failure."""

from stoker.supervisor.failure import Reporter as Reporter
