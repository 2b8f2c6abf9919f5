"""The stand-ins for arrays and numbers, whose operations build graph IR."""
