"""Find out what miscompiles a program. All of it is private: see `treadle.testing`."""
