"""Statistics that know nothing of embryos: the bootstrap, concordance, counts and linear fits."""
