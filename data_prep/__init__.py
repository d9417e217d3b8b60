"""One script per public dataset, which downloads, verifies and prepares it."""
