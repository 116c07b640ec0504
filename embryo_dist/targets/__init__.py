"""What a model predicts: each kind's labels, readout, calibration, metrics and columns."""
