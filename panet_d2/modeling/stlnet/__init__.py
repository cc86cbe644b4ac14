"""STLNet (Zhu et al., 2021)."""
