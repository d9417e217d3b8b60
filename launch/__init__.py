"""Launchers that start the trainer on several processes. See docs/guides/launching.md."""
