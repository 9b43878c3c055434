"""Text, image, audio, video and face feature extraction."""
