"""Statistics that know nothing of embryos: the bootstrap, concordance and linear fits."""
