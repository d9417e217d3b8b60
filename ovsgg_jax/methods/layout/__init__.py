"""The layout scorer: predicts relations from the class names and boxes of two objects."""
