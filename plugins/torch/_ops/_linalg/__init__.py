"""The ops behind `torch.linalg`."""
