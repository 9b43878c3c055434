"""File, logging, device and table utilities, without machine learning logic."""
