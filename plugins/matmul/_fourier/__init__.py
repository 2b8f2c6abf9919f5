"""The `fourier` scheduler, for many short Fourier transforms side by side."""
