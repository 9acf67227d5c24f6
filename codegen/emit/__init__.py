"""Writes a program as the files of a build."""
