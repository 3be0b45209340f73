"""What every operation shares: registering operators, choosing a back end, loading its kernels."""
