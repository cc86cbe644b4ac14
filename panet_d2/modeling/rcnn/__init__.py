"""Classic R-CNN (Girshick et al., 2016)."""
