"""Do a frozen network's class activation maps agree with its decisions? After Camargo (2022)."""
