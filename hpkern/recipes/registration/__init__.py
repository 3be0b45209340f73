"""VoxelMorph registration, with max, average or block-PCA pooling."""
