"""The search behind `treadle tune`. All of it is private."""
