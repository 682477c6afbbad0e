"""Drives SGLang's real caches, requests and batches, in place of its scheduler."""
