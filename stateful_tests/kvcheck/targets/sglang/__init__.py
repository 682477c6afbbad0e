"""Unmodified SGLang as a target: any release, or a checkout, without its dependencies."""
