"""From a frame to a sample: finding the embryo, cropping it, or cutting tiles."""
