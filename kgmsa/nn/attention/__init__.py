"""Attention and Transformer layers."""
