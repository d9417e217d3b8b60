"""The visual scorer, which predicts relations from image features, class names and box geometry."""
