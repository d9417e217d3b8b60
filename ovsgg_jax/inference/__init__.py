"""Predicts scene graphs from images, with any model in `registry.METHODS`."""
