"""The pipeline of `ovsgg augment`: generates text-only scenes for DPA-SGG (pseudo-visual augmentation)."""
