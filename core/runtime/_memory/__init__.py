"""The arrays of a call: whose they are, where they live and how they are laid out."""
