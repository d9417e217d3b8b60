"""OvSGTR at CPU scale: its edge head on frozen OWL-ViT, for caption pre-training and distillation.

The edge head is OvSGTR's relation classifier.
"""
