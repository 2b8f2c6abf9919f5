"""From a graph to built kernels, through the memory and disk caches."""
