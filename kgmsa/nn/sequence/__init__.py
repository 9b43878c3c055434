"""Layers and operations on nodes that are ordered by time."""
