"""hpkern inside other frameworks."""
