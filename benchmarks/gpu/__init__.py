"""The benchmark for a GPU. It needs no network, no data and no peer package."""
