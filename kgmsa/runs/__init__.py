"""Run directories, their configuration, and inference with trained models."""
