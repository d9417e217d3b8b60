"""Grounding DINO, with the relation queries of OvSGTR."""
