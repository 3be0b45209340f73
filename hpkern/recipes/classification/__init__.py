"""What the recipes that classify 2D images share."""
