"""Helpers that every layer may use: safe writing, and reading `name:option=value` specs."""
