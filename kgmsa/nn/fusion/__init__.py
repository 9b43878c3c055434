"""Layers that combine modalities."""
