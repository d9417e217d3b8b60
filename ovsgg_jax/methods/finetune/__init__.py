"""Fine-tuning of the default model, `methods.visual`, on the user's predicates."""
