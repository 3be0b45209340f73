"""The transfer-learning study, following Park et al. 2018."""
