"""What two models each rely on (Rymarczyk et al. 2022)."""
