"""A rule-based parser from part-of-speech tags to triplets. `language.parsing` is its entry point."""
