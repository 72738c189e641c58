"""Tracing without waiting for a device: scans go to a log, and are judged when it is read."""
