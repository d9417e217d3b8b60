"""DPA-SGG: learned prompt prefixes for a frozen dual encoder."""
