"""Drives an engine through the public protocol, which speaks in pages where kvcheck has slots."""
