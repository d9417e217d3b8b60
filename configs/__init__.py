"""The training configs. Each file defines `get_config(preset)`."""
