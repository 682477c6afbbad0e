"""Drivers only choose commands. All of them go through the same lockstep step."""
