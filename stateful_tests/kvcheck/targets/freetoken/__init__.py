"""Unmodified FreeToken as a target, through the public protocol alone."""
