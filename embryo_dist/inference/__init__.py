"""Using a finished model: features, predictions, ensembles, Grad-CAM and export."""
