"""The input pipeline of OvSGTR: augmentation, prompt sampling and batching."""
