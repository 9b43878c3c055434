"""The baseline models that the papers compare against, one per module."""
