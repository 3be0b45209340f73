"""A 3D U-Net that segments volumes, with max, average or block-PCA pooling."""
