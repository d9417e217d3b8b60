"""Caption parsing, predicate normalization, WordNet distances and an LLM client. None of it imports JAX."""
