"""Program in, tensors out. Nothing here imports torch.fx."""
