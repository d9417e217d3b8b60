"""The pipeline of `ovsgg captions`: parses captions and grounds their triplets to make pseudo labels."""
