"""OvSGTR: Grounding DINO with a relation classifier, which the code calls the edge head."""
