"""Self-contained HTML reports, made from saved results."""
