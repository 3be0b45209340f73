"""Group and instance norm, fused with ReLU, LeakyReLU or PReLU."""
