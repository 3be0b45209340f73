"""`hpkern train mvt-ofml`: a ResNet and a multi-view Transformer that teach each other."""
