"""PyTorch models: those of timm and transformers from a hub folder, and any live module."""
