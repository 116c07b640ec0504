"""What trains an encoder: each method's views, augmentation, head, loss and schedule."""
