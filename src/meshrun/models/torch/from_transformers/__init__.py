"""Build one of transformers' models, from a folder or the Hub. This needs PyTorch."""
