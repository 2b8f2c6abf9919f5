"""What `treadle explain` finds out about a compile, and how it shows that. It is private."""
