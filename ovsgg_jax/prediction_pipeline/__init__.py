"""The pipeline of `ovsgg predict`: input discovery, resumption, prediction and drawing."""
