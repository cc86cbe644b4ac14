"""SOLO, Decoupled SOLO and SOLOv2 (Wang et al., 2020)."""
